"""An expression as a value, which rules can compare, question and rewrite."""

import io
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple

import polars as pl

from cmr.errors import UsageError
from cmr.expressions.trees import (
    MISJUDGED_WITHOUT_TYPES,
    NAMINGS,
    Effect,
    Tree,
    bare,
    column_in,
    decoded,
    deep,
    effect_of,
    encoded,
    family_of,
    find,
    inputs_of,
    is_constant,
    kind_of,
    listed_in,
    mapped,
    nodes_in,
    operation_of,
    with_functions,
    with_inputs,
)
from cmr.frames.checks import polars_errors
from cmr.hidden import HIDDEN, is_hidden, shown
from cmr.shipping.capture import Captured

Schema = Mapping[str, pl.DataType]

_SELECTED = "__cmr_selected:"
DIVISIONS = {"TrueDivide", "FloorDivide", "RustDivide", "Modulus"}
_ARITHMETIC = {"Plus", "Minus", "Multiply"}
_USERS_CODE = {"AnonymousFunction", "AnonymousAgg", "FfiPlugin", "callback"}
_TOTAL_FUNCTIONS = {
    *("Boolean", "Abs", "Negate", "Round", "Floor", "Ceil", "FillNull", "Coalesce", "NullCount"),
    *("Year", "Quarter", "Month", "Week", "WeekDay", "Day", "Hour", "Minute", "Second", "Date"),
    *("StartsWith", "EndsWith", "LenChars", "LenBytes", "Uppercase", "Lowercase"),
    *("Shift", "Diff", "Rank", "CumCount", "CumMin", "CumMax", "CumSum", "RowEncode"),
}
_IN_ANY_ORDER = {
    *("Len", "Count", "NullCount", "NUnique", "ApproxNUnique", "Min", "Max", "Sum", "Mean"),
    *("Median", "Quantile", "Std", "Var", "Any", "All", "Filter", "DropNulls"),
}
_NARROW_INTEGERS = (pl.Int8, pl.Int16, pl.Int32, pl.Int64, pl.UInt8, pl.UInt16, pl.UInt32)


class Operation(NamedTuple):
    """The outermost node of an expression."""

    name: str
    """Polars' own, such as `Sum`."""
    options: Any
    inputs: list["Expression"]


class Expression:
    """Frozen when it is declared. Two are equal if they say the same, and call no user's code."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self._answers: dict[object, Any] = {}

    @classmethod
    def of(cls, expression: pl.Expr) -> "Expression":
        try:
            return cls(expression.meta.serialize())
        except Exception as error:
            raise UsageError(f"{expression} cannot be sent to the workers: {error}") from None

    def __eq__(self, other: object) -> bool:
        same = isinstance(other, Expression) and self._data == other._data
        return same and (self is other or not self.calls_user)

    def __hash__(self) -> int:
        return hash(self._data)

    def __reduce__(self) -> Any:
        return Expression, (self._data,)

    def __cmr_digest__(self) -> object:
        load = partial(Captured.of_pickle, name="an expression's function")
        return with_functions(self.tree, load) if self.calls_user else self._data

    def __str__(self) -> str:
        if self.name is not None and self.copies == self.name:
            return shown(self.name)
        return shown(str(self.polars).replace("dyn int: ", "").replace("dyn float: ", ""))

    @cached_property
    def polars(self) -> pl.Expr:
        return pl.Expr.deserialize(io.BytesIO(self._data))

    @cached_property
    def tree(self) -> Tree:
        return decoded(self._data)

    @cached_property
    def name(self) -> str | None:
        """`None` if only a schema can tell, or if it has several outputs."""
        kind, body = kind_of(self.tree)
        if kind == "Column":
            return str(body)
        meta = self.polars.meta
        return (
            None if meta.has_multiple_outputs() else meta.output_name(raise_if_undetermined=False)
        )

    @cached_property
    def copies(self) -> str | None:
        """The column that it is, under whatever name."""
        return column_in(self.tree)

    @property
    def size_bytes(self) -> int:
        return len(self._data)

    @property
    def matches_text(self) -> bool:
        return family_of(self.tree) == "StringExpr"

    @property
    def is_selector(self) -> bool:
        return kind_of(self.tree)[0] == "Selector"

    @property
    def is_wildcard(self) -> bool:
        return bool(self.tree == {"Selector": "Wildcard"})

    @cached_property
    def columns(self) -> frozenset[str] | None:
        """Those that it reads. `None` if a selector makes that depend on the schema."""
        listed = [listed_in(node) for node in find(self.tree, "Selector")]
        if None in listed:
            return None
        named = [node["Column"] for node in find(self.tree, "Column")]
        return frozenset(named).union(*filter(None, listed))

    @cached_property
    def calls_user(self) -> bool:
        return any(not _USERS_CODE.isdisjoint(node) for node in nodes_in(self.tree))

    @cached_property
    def is_repeatable(self) -> bool:
        return not (self.calls_user or find(self.tree, "Random") or find(self.tree, "Sample"))

    def can_raise(self, schema: Schema | None, *, overflow: bool = True) -> bool:
        """Whether some values could make it fail. The overflow of a decimal counts if asked."""
        read = [schema[n] for n in self.columns or () if n in schema] if schema else []
        if read[1:] and any(dtype.is_nested() or dtype == pl.Enum for dtype in read):
            return True  # Two lists may differ in length, and a text may not be in an enum.
        decimals = any(dtype.is_decimal() for dtype in read) or bool(find(self.tree, "Decimal"))
        pending = [self.tree]
        while pending:
            kind, body = kind_of(node := pending.pop())
            if kind == "BinaryExpr":
                by_a_column = body["op"] in DIVISIONS and not is_constant(body["right"])
                if (by_a_column and (decimals or not schema)) or (
                    overflow and decimals and body["op"] in _ARITHMETIC | DIVISIONS
                ):
                    return True
            elif not _is_total(node, schema):
                return True
            pending += inputs_of(node)
        return False

    def alias(self, name: str) -> "Expression":
        return self if self.name == name else built({"Alias": [self.tree, name]})

    def unnamed(self) -> "Expression":
        tree = self.tree
        while kind_of(tree)[0] in NAMINGS:
            (tree,) = inputs_of(tree)
        return built(tree)

    def substituted(self, columns: Mapping[str, "Expression"]) -> "Expression":
        """With other expressions in the place of some columns. Its name may change."""
        trees = {name: bare(new.tree) for name, new in columns.items() if new.copies != name}
        if not trees:
            return self
        return rewritten(self.tree, lambda n: trees.get(n["Column"]) if "Column" in n else None)

    def conjuncts(self) -> list["Expression"]:
        """As a predicate, it holds just where all of these do."""
        return self._terms("And")

    def disjuncts(self) -> list["Expression"]:
        return self._terms("Or")

    def typed(self, dtype: pl.DataType | None) -> "Expression | None":
        """As it would be in a column. An untyped constant takes its type from what it meets."""
        if not find(self.tree, "Dyn"):
            return self
        return None if dtype is None else Expression.of(self.polars.cast(dtype, strict=False))

    def types_read(self, schema: Schema) -> Schema:
        """No more of a schema than it needs, so that a wide table costs no more than a narrow."""
        if self.columns is None or not all(name in schema for name in self.columns):
            return schema  # An error lists them all.
        return {name: schema[name] for name in sorted(self.columns)}

    def outputs(self, schema: Schema) -> Schema:
        """The names and types of what it gives. It raises Polars' own errors."""
        if self.name is not None and self.copies is not None and self.copies in schema:
            return {self.name: schema[self.copies]}
        outputs: Schema = self._ask("outputs", schema)
        return outputs

    def is_scalar(self, schema: Schema) -> bool:
        return not self._is_plain and bool(self._ask("is_scalar", schema))

    @property
    def surely_works_row_by_row(self) -> bool:
        """Whatever the schema."""
        return self._is_plain or bool(self._is_row_separable)

    @property
    def guesses_a_format(self) -> bool:
        parsers = [node["Strptime"] for node in find(self.tree, "Strptime")]
        return any(options["format"] is None for _, options in parsers)

    def works_row_by_row(self, schema: Schema | None) -> bool:
        """With no schema, False only if that is certain."""
        if self._is_plain:
            return True
        if schema:
            return bool(self._ask("is_row_separable", schema))
        return self._is_row_separable is not False

    @cached_property
    def _is_row_separable(self) -> bool | None:
        if not any(find(self.tree, kind) for kind in MISJUDGED_WITHOUT_TYPES):
            with suppress(pl.exceptions.PolarsError):
                return self.polars.meta.is_row_separable()
        return None

    def keeps_length(self, schema: Schema) -> bool:
        return self._is_plain or bool(self._ask("is_length_preserving", schema))

    def expanded(
        self, schema: Schema | None, keys: Sequence[str] | None = None
    ) -> list["Expression"]:
        """One named expression for each output, as far as can be. `keys` are those of an `agg`."""
        selectors = find(self.tree, "Selector")
        if not schema or not selectors:
            if (listed := listed_in(self.tree)) is not None:
                return list(map(column, listed))
            unnamed = self.name is None and schema and len(outputs := self.outputs(schema)) == 1
            return [self.alias(*outputs) if unnamed else self]
        selected = [_selected(built(selector), schema, keys) for selector in selectors]

        def with_each(choices: Iterable[Tree]) -> Expression:
            chosen = dict(zip(map(id, selectors), choices, strict=True))
            return rewritten(self.tree, lambda node: chosen.get(id(node)))

        by_name = [{"Selector": {"ByName": {"names": n, "strict": True}}} for n in selected]
        whole = with_each(by_name)
        if len({len(names) for names in selected}) > 1 or not selected[0]:
            return [whole]
        # A function such as `sum_horizontal` takes all that a selector gives at once.
        firsts = [{"Column": names[0]} for names in selected]
        for number, selector in enumerate(by_name):
            alone = with_each([*firsts[:number], selector, *firsts[number + 1 :]])
            if selected[0][1:] and alone._is_one_output(schema):
                return [whole]
        apart = (with_each({"Column": n} for n in names) for names in zip(*selected, strict=True))
        return [named for each in apart for named in each.expanded(schema)]

    @cached_property
    def operation(self) -> Operation:
        return Operation(*operation_of(self.tree), list(map(built, inputs_of(self.tree))))

    def applied_to(self, *inputs: pl.Expr) -> pl.Expr:
        """The same operation, with those in the place of its first inputs."""
        trees = (Expression.of(input).tree for input in inputs)
        return built(with_inputs(self.tree, lambda old: next(trees, old))).polars

    @property
    def reads_rows(self) -> bool:
        """Whether it needs a table at all: for a column, or for the number of rows."""
        return self.columns != frozenset() or self.counts_rows

    @cached_property
    def counts_rows(self) -> bool:
        """Whether it has a `pl.len()`, which reads no column."""
        values = (value for node in nodes_in(self.tree) for value in node.values())
        return any(v == "Len" or (type(v) is list and "Len" in v) for v in [self.tree, *values])

    @cached_property
    def ignores_order(self) -> bool:
        """Whether it is sure to give each row, or each group, the same in any order of the rows."""
        pending = [self.tree]
        while pending:
            name, body = operation_of(node := pending.pop())
            if name == "Over" and body["mapping"] == "GroupsToRows":
                pending.append(body["function"])
            elif name not in _IN_ANY_ORDER and effect_of(node) is not Effect.ELEMENTWISE:
                return False
            inputs = inputs_of(node)
            if sum(operation_of(input)[0] in ("Filter", "DropNulls") for input in inputs) > 1:
                return False  # Their values are paired by position.
            pending += inputs
        return True

    def _ask(self, question: str, schema: Schema) -> Any:
        """Each rule makes nodes anew, and Polars is slow to answer about a long expression."""
        key = question, *(read := self.types_read(schema)).items()
        if key not in self._answers:
            self._answers[key] = (
                pl.LazyFrame(schema=read).select(self.polars).collect_schema()
                if question == "outputs"
                else getattr(self.polars.meta, question)(schema=read)
            )
        return self._answers[key]

    def _is_one_output(self, schema: Schema) -> bool:
        with suppress(pl.exceptions.PolarsError):  # Several may clash, for want of names.
            return len(self.outputs(schema)) == 1
        return False

    @cached_property
    def _is_plain(self) -> bool:
        """Only operators over columns, which Polars would take quadratic time to confirm."""
        pending = [self.tree]
        while pending:
            kind, body = kind_of(node := pending.pop())
            if kind not in ("BinaryExpr", "Alias", "Column", "Literal") or (
                kind == "Literal" and kind_of(body)[0] not in ("Dyn", "Scalar")
            ):
                return False
            pending += inputs_of(node)
        return bool(self.columns)

    def _terms(self, operator: str) -> list["Expression"]:
        if find(self.tree, "Selector"):  # It may stand for several terms.
            return [self]
        terms, pending = [], [self.tree]
        while pending:
            kind, body = kind_of(node := bare(pending.pop()))
            if kind == "BinaryExpr" and body["op"] == operator:
                pending += reversed(inputs_of(node))
            else:
                terms.append(node)
        return list(map(built, terms)) if len(terms) > 1 and not self.calls_user else [self]


@lru_cache(maxsize=4096)
def column(name: str) -> Expression:
    """That very column, though `pl.col` would read a name such as `*` as a pattern."""
    return built({"Column": name})


def all_of(predicates: Sequence[Expression]) -> Expression:
    return _joined("And", list(dict.fromkeys(predicates)))


def any_of(predicates: Sequence[Expression]) -> Expression:
    return _joined("Or", list(dict.fromkeys(predicates)))


def expanded(expressions: Iterable[Expression], schema: Schema | None) -> tuple[Expression, ...]:
    return tuple(each for expression in expressions for each in expression.expanded(schema))


def columns_read(expressions: Iterable[Expression]) -> frozenset[str] | None:
    each = [expression.columns for expression in expressions]
    return None if None in each else frozenset[str]().union(*filter(None, each))


def require_row_by_row(step: str, expressions: Iterable[Expression], schema: Schema | None) -> None:
    for expression in expressions:
        with polars_errors(step):
            if not expression.works_row_by_row(schema):
                raise UsageError(
                    f"{step}: {expression} does not work row by row, and cannot be computed "
                    "exactly here. Give its aggregates and windows columns of their own first."
                )


def _joined(operator: str, terms: Sequence[Expression]) -> Expression:
    def tree(some: Sequence[Expression]) -> Tree:
        if len(some) == 1:
            return some[0].tree
        left, right = some[: len(some) // 2], some[len(some) // 2 :]
        return {"BinaryExpr": {"left": tree(left), "op": operator, "right": tree(right)}}

    return terms[0] if len(terms) == 1 else built(tree(terms))


def built(tree: Tree) -> Expression:
    return Expression(encoded(tree))


def rewritten(tree: Tree, change: Callable[[Tree], Tree]) -> Expression:
    with deep():
        return built(mapped(tree, change))


def _selected(chosen: Expression, schema: Schema, keys: Sequence[str] | None) -> list[str]:
    ours, selector = HIDDEN in str(chosen.tree), chosen.polars
    rows = pl.LazyFrame(schema={n: t for n, t in schema.items() if ours or not is_hidden(n)})
    if keys is None:
        return rows.select(selector).collect_schema().names()
    # Inside `agg`, some kinds of selector pass over the keys and some do not.
    groups = rows.group_by(pl.lit(0).alias(key) for key in keys or ["__cmr_all"])
    names = groups.agg(selector.name.prefix(_SELECTED)).collect_schema()
    return [name.removeprefix(_SELECTED) for name in names if name.startswith(_SELECTED)]


def _is_total(node: Tree, schema: Schema | None) -> bool:
    """Whether a node gives an answer for all values of its inputs."""
    kind, body = kind_of(node)
    if kind == "Over":
        parts = [body["function"], *body["partition_by"], *(body["order_by"] or ())[:1]]
        return not any(built(part).can_raise(schema, overflow=False) for part in parts)
    if kind == "Function":
        names = family_of(node), operation_of(node)[0]
        constants = names[-1] in ("Contains", "Slice") and all(map(is_constant, body["input"][1:]))
        return (constants and "StringExpr" in names) or not _TOTAL_FUNCTIONS.isdisjoint(names)
    if kind == "Cast" and "Literal" in body["dtype"]:
        source, target = (
            (schema or {}).get(column_in(body["expr"]) or ""),
            body["dtype"]["Literal"],
        )
        widens = source is not None and (
            (source.is_numeric() and target in ("Float64", "Float32", "String"))
            or (source in _NARROW_INTEGERS and target in ("Int64", "Int128"))
        )
        return widens or body["options"] != "Strict" or is_constant(body["expr"])
    if kind == "Agg":
        return "Item" not in body
    return kind in ("Column", "Literal", "Len", "Alias", "Ternary", "Filter")
