"""The one place that looks inside a Polars expression.

It reads the serialised form, which Polars does not promise to keep. So `pyproject.toml` allows only
the versions that `tests/plan/test_expressions.py` has passed on. A form that is not known here is
never moved, dropped or taken apart.
"""

import io
import sys
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import msgspec
import polars as pl

from cmr.errors import UsageError
from cmr.frames.checks import polars_errors

Tree = Any
Schema = Mapping[str, pl.DataType]

_DEEPEST_TREE = 40_000
_LONG_CHAIN = 32
_SELECTED = "__cmr_selected:"
_COMPARISONS = {"Eq": "==", "Lt": "<", "LtEq": "<=", "Gt": ">", "GtEq": ">="}
_MIRRORED = {"==": "==", "<": ">", "<=": ">=", ">": "<", ">=": "<="}
_DIVISIONS = {"TrueDivide", "FloorDivide", "RustDivide", "Modulus"}
_ARITHMETIC = {"Plus", "Minus", "Multiply"}
_USERS_CODE = {"AnonymousFunction", "AnonymousAgg", "FfiPlugin", "callback"}
_TOTAL_FUNCTIONS = {
    *("Boolean", "Abs", "Negate", "Round", "Floor", "Ceil", "FillNull", "Coalesce", "NullCount"),
    *("Year", "Quarter", "Month", "Week", "WeekDay", "Day", "Hour", "Minute", "Second", "Date"),
    *("StartsWith", "EndsWith", "LenChars", "LenBytes", "Uppercase", "Lowercase"),
}
_NARROW_INTEGERS = (pl.Int8, pl.Int16, pl.Int32, pl.Int64, pl.UInt8, pl.UInt16, pl.UInt32)
_deep_lock = threading.RLock()


class Comparison(NamedTuple):
    """A column against constants."""

    column: str
    operator: str
    """One of == < <= > >= between in."""
    values: list[pl.Expr]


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

    def __str__(self) -> str:
        if self.name is not None and self.copies == self.name:
            return self.name
        return str(self.polars).replace("dyn int: ", "").replace("dyn float: ", "")

    @cached_property
    def polars(self) -> pl.Expr:
        return pl.Expr.deserialize(io.BytesIO(self._data))

    @cached_property
    def _tree(self) -> Tree:
        with _deep():
            return msgspec.msgpack.decode(self._data)

    @cached_property
    def name(self) -> str | None:
        """`None` if only a schema can tell, or if it has several outputs."""
        kind, body = _kind(self._tree)
        if kind == "Column":
            return str(body)
        meta = self.polars.meta
        return (
            None if meta.has_multiple_outputs() else meta.output_name(raise_if_undetermined=False)
        )

    @cached_property
    def copies(self) -> str | None:
        """The column that it is, under whatever name."""
        return _column_in(self._tree)

    @property
    def size_bytes(self) -> int:
        return len(self._data)

    @property
    def matches_text(self) -> bool:
        kind, body = _kind(self._tree)
        return kind == "Function" and "StringExpr" in _function_names(body)

    @property
    def is_selector(self) -> bool:
        return _kind(self._tree)[0] == "Selector"

    @property
    def is_wildcard(self) -> bool:
        return bool(self._tree == {"Selector": "Wildcard"})

    @cached_property
    def columns(self) -> frozenset[str] | None:
        """Those that it reads. `None` if a selector makes that depend on the schema."""
        listed = [_listed(node) for node in _find(self._tree, "Selector")]
        if None in listed:
            return None
        named = [node["Column"] for node in _find(self._tree, "Column")]
        return frozenset(named).union(*filter(None, listed))

    @cached_property
    def calls_user(self) -> bool:
        return any(not _USERS_CODE.isdisjoint(node) for node in _nodes(self._tree))

    def can_raise(self, schema: Schema | None, *, overflow: bool = True) -> bool:
        """Whether some values could make it fail. The overflow of a decimal counts if asked."""
        read = [schema[n] for n in self.columns or () if n in schema] if schema else []
        if read[1:] and any(dtype.is_nested() or dtype == pl.Enum for dtype in read):
            return True  # Two lists may differ in length, and a text may not be in an enum.
        decimals = any(dtype.is_decimal() for dtype in read) or bool(_find(self._tree, "Decimal"))
        pending = [self._tree]
        while pending:
            kind, body = _kind(node := pending.pop())
            if kind == "BinaryExpr":
                by_a_column = body["op"] in _DIVISIONS and not _is_constant(body["right"])
                if (by_a_column and (decimals or not schema)) or (
                    overflow and decimals and body["op"] in _ARITHMETIC | _DIVISIONS
                ):
                    return True
            elif not _is_total(kind, body, schema):
                return True
            pending += _inputs(node)
        return False

    def alias(self, name: str) -> "Expression":
        return self if self.name == name else _built({"Alias": [self._tree, name]})

    def substituted(self, columns: Mapping[str, "Expression"]) -> "Expression":
        """With other expressions in the place of some columns. Its name may change."""
        trees = {name: _bare(new._tree) for name, new in columns.items() if new.copies != name}
        if not trees:
            return self
        return _rewritten(self._tree, lambda n: trees.get(n["Column"]) if "Column" in n else None)

    def conjuncts(self) -> list["Expression"]:
        """As a predicate, it holds just where all of these do."""
        return self._terms("And")

    def implied(self, columns: Collection[str]) -> "Expression | None":
        """A predicate on those columns alone, which holds wherever this one does."""
        if self.columns and all(name in columns for name in self.columns):
            return self
        options = []
        for option in self.disjuncts():
            own = [
                c for c in option.conjuncts() if c.columns and all(n in columns for n in c.columns)
            ]
            if not own:
                return None
            options.append(all_of(own))
        return any_of(options)

    def disjuncts(self) -> list["Expression"]:
        return self._terms("Or")

    def balanced(self) -> "Expression":
        """The same predicate. Polars takes quadratic time over a long chain of `|`."""
        options = self.disjuncts()
        return any_of(options) if len(options) > _LONG_CHAIN else self

    @cached_property
    def comparison(self) -> Comparison | None:
        kind, body = _kind(_bare(self._tree))
        if kind == "BinaryExpr" and (operator := _COMPARISONS.get(body["op"])):
            first, *values = body["left"], body["right"]
            if _is_constant(first):
                first, values, operator = values[0], [first], _MIRRORED[operator]
        elif kind == "Function" and (name := _function_names(body)[-1]) in ("IsBetween", "IsIn"):
            operator, (first, *values) = "in" if name == "IsIn" else "between", body["input"]
            if _find(body["function"], "nulls_equal") == [{"nulls_equal": True}]:
                return None
        else:
            return None
        if (compared := _column_in(first)) is None or not all(map(_is_constant, values)):
            return None
        return Comparison(compared, operator, [_built(value).polars for value in values])

    @cached_property
    def in_any_type(self) -> "Expression | None":
        """As a hint for a column that has equal values, in a type that may be another.

        It must only compare with constants that no type rounds, and an enum has its own order.
        """
        terms = [term.comparison for option in self.disjuncts() for term in option.conjuncts()]
        kinds = set()
        for term in terms:
            for value in term.values if term else ():
                dtype = pl.LazyFrame().select(value).collect_schema().dtypes()[0]
                item = getattr(dtype, "inner", dtype)
                text = item == pl.String and term and term.operator in ("==", "in")
                kinds.add("plain" if text or item.is_integer() else item.base_type())
        if not all(terms) or not kinds <= {"plain", pl.Date}:
            return None
        # A date means another instant in another zone. This form skips folders, but no row group.
        return Expression.of(~~self.polars) if pl.Date in kinds else self

    @cached_property
    def tells_zeros_apart(self) -> bool:
        """Whether it might differ for 0.0 and -0.0, which are one key."""
        operators = {node["BinaryExpr"]["op"] for node in _find(self._tree, "BinaryExpr")}
        return bool(operators & _DIVISIONS or _find(self._tree, "Cast")) and not self.comparison

    def typed(self, dtype: pl.DataType | None) -> "Expression | None":
        """As it would be in a column. An untyped constant takes its type from what it meets."""
        if not _find(self._tree, "Dyn"):
            return self
        return None if dtype is None else Expression.of(self.polars.cast(dtype, strict=False))

    @property
    def equated(self) -> tuple[str, str] | None:
        """The columns of `a == b`."""
        kind, body = _kind(_bare(self._tree))
        if kind != "BinaryExpr" or body["op"] != "Eq":
            return None
        left, right = _column_in(body["left"]), _column_in(body["right"])
        return None if left is None or right is None else (left, right)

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

    def works_row_by_row(self, schema: Schema | None) -> bool:
        """With no schema, False only if that is certain."""
        if self._is_plain:
            return True
        if schema:
            return bool(self._ask("is_row_separable", schema))
        if not any(_find(self._tree, kind) for kind in ("IsIn", "Replace", "ReplaceStrict")):
            with suppress(pl.exceptions.PolarsError):
                return self.polars.meta.is_row_separable()
        return True

    def keeps_length(self, schema: Schema) -> bool:
        return self._is_plain or bool(self._ask("is_length_preserving", schema))

    def expanded(
        self, schema: Schema | None, keys: Sequence[str] | None = None
    ) -> list["Expression"]:
        """One named expression for each output, as far as can be. `keys` are those of an `agg`."""
        selectors = _find(self._tree, "Selector")
        if not schema or not selectors:
            if (listed := _listed(self._tree)) is not None:
                return list(map(column, listed))
            unnamed = self.name is None and schema and len(outputs := self.outputs(schema)) == 1
            return [self.alias(*outputs) if unnamed else self]
        selected = [_selected(_built(selector).polars, schema, keys) for selector in selectors]

        def with_each(choices: Iterable[Tree]) -> Expression:
            chosen = dict(zip(map(id, selectors), choices, strict=True))
            return _rewritten(self._tree, lambda node: chosen.get(id(node)))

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

    @property
    def aggregation(self) -> "tuple[str, Expression] | None":
        """For a plain aggregate of one input, Polars' name for its kind, and that input."""
        kind, body = _kind(self._tree)
        inputs = _inputs(self._tree) if kind == "Agg" else []
        return (_kind(body)[0], _built(inputs[0])) if len(inputs) == 1 else None

    def aggregating(self, values: pl.Expr) -> pl.Expr:
        """The same aggregate, of other values."""
        (old,), new = _inputs(self._tree), Expression.of(values)._tree
        return _rewritten(self._tree, lambda node: new if node is old else None).polars

    def with_aggregates(self, replace: Callable[["Expression"], pl.Expr]) -> "Expression":
        """With each aggregate over the table's rows replaced, the innermost first."""

        def visit(node: Tree) -> Tree:
            if _kind(node)[0] != "Agg":
                return None
            inner = _mapped(node["Agg"], visit, into_scopes=False)
            return Expression.of(replace(_built({"Agg": inner})))._tree

        with _deep():
            return _built(_mapped(self._tree, visit, into_scopes=False))

    def over_aggregates(self, replace: Callable[["Expression"], pl.Expr | None]) -> pl.Expr | None:
        """The same, if it is only arithmetic over aggregates, and `replace` takes them all."""

        def visit(node: Tree) -> Tree:
            kind, body = _kind(node)
            if kind in ("Agg", "Len") and (new := replace(_built(node))) is not None:
                return Expression.of(new)._tree
            if kind == "Literal" and _built(node).is_scalar({}):
                return node
            if kind in ("Alias", "RenameAlias", "KeepName"):
                return visit(*_inputs(node))
            if kind == "Cast" and "Literal" in body["dtype"]:
                return {kind: body | {"expr": visit(body["expr"])}}
            if kind == "BinaryExpr":
                return {kind: body | {side: visit(body[side]) for side in ("left", "right")}}
            if kind == "Function" and _is_elementwise(body):
                # Each keeps its name, which `pl.struct` makes a field's.
                named = [{"Alias": [visit(i), _built(i).name or ""]} for i in body["input"]]
                return {kind: body | {"input": named}}
            raise _NeedsRows

        with _deep(), suppress(_NeedsRows):
            return _built(visit(self._tree)).polars
        return None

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
        pending = [self._tree]
        while pending:
            kind, body = _kind(node := pending.pop())
            if kind not in ("BinaryExpr", "Alias", "Column", "Literal") or (
                kind == "Literal" and _kind(body)[0] not in ("Dyn", "Scalar")
            ):
                return False
            pending += _inputs(node)
        return bool(self.columns)

    def _terms(self, operator: str) -> list["Expression"]:
        if _find(self._tree, "Selector"):  # It may stand for several terms.
            return [self]
        terms, pending = [], [self._tree]
        while pending:
            kind, body = _kind(node := _bare(pending.pop()))
            if kind == "BinaryExpr" and body["op"] == operator:
                pending += reversed(_inputs(node))
            else:
                terms.append(node)
        return list(map(_built, terms)) if len(terms) > 1 and not self.calls_user else [self]


class _NeedsRows(Exception):
    pass


@lru_cache(maxsize=4096)
def column(name: str) -> Expression:
    """That very column, though `pl.col` would read a name such as `*` as a pattern."""
    return _built({"Column": name})


def all_of(predicates: Sequence[Expression]) -> Expression:
    return _joined("And", list(dict.fromkeys(predicates)))


def any_of(predicates: Sequence[Expression]) -> Expression:
    return _joined("Or", list(dict.fromkeys(predicates)))


def columns_read(expressions: Iterable[Expression]) -> frozenset[str] | None:
    each = [expression.columns for expression in expressions]
    return None if None in each else frozenset[str]().union(*filter(None, each))


def require_row_by_row(step: str, expressions: Iterable[Expression], schema: Schema | None) -> None:
    for expression in expressions:
        with polars_errors(step):
            if not expression.works_row_by_row(schema):
                raise UsageError(
                    f"{step}: {expression} does not work row by row, so its answer would depend on "
                    "how the table is cut into chunks. Aggregate with group_by().agg() and join "
                    "the result back, use neighbor for windows, or give parsers an explicit format."
                )


def _joined(operator: str, terms: Sequence[Expression]) -> Expression:
    def tree(some: Sequence[Expression]) -> Tree:
        if len(some) == 1:
            return some[0]._tree
        left, right = some[: len(some) // 2], some[len(some) // 2 :]
        return {"BinaryExpr": {"left": tree(left), "op": operator, "right": tree(right)}}

    return terms[0] if len(terms) == 1 else _built(tree(terms))


@contextmanager
def _deep() -> Iterator[None]:
    """A chain of a thousand terms is deeper than Python's usual limit."""
    with _deep_lock:
        usual = sys.getrecursionlimit()
        sys.setrecursionlimit(max(usual, _DEEPEST_TREE))
        try:
            yield
        finally:
            sys.setrecursionlimit(usual)


def _built(tree: Tree) -> Expression:
    with _deep():
        return Expression(msgspec.msgpack.encode(tree))


def _kind(node: Tree) -> tuple[str, Any]:
    return next(iter(node.items())) if isinstance(node, dict) else (node, None)


def _inputs(node: Tree) -> list[Tree]:
    """Only for the kinds that are named in this file."""
    kind, body = _kind(node)
    if kind == "Agg":
        body = _kind(body)[1]
        return [body[0] if isinstance(body, list) else body.get("input", body)] if body else []
    if kind in ("Alias", "KeepName"):
        return [body[0] if kind == "Alias" else body]
    if kind == "Function":
        return list(body["input"])
    fields = ("left", "right", "predicate", "truthy", "falsy", "expr", "input", "by")
    known = kind in ("BinaryExpr", "Ternary", "Cast", "RenameAlias", "Filter")
    return [body[field] for field in fields if field in body] if known else []


def _nodes(tree: Tree) -> Iterator[dict[str, Any]]:
    """Every mapping at any depth, whatever its kind, from left to right."""
    pending = [tree]
    while pending:
        if isinstance(node := pending.pop(), dict):
            yield node
            pending += reversed(node.values())
        elif isinstance(node, list):
            pending += reversed(node)


def _find(tree: Tree, kind: str) -> list[Tree]:
    return [node for node in _nodes(tree) if kind in node or kind == node.get("function")]


def _mapped(node: Tree, change: Callable[[Tree], Tree], *, into_scopes: bool = True) -> Tree:
    """`change` gives a node's replacement, or `None` to look inside it."""
    if isinstance(node, list):
        return [_mapped(item, change, into_scopes=into_scopes) for item in node]
    if not isinstance(node, dict) or not node:
        return node
    return change(node) or {
        key: _mapped(value, change, into_scopes=into_scopes)
        if into_scopes or key != "evaluation"
        else value
        for key, value in node.items()
    }


def _rewritten(tree: Tree, change: Callable[[Tree], Tree]) -> Expression:
    with _deep():
        return _built(_mapped(tree, change))


def _bare(node: Tree) -> Tree:
    while _kind(node)[0] == "Alias":
        node = node["Alias"][0]
    return node


def _column_in(node: Tree) -> str | None:
    kind, body = _kind(_bare(node))
    return str(body) if kind == "Column" else None


def _listed(node: Tree) -> list[str] | None:
    """The names of `pl.col("a", "b")`."""
    kind, body = _kind(node)
    by_name = body.get("ByName") if kind == "Selector" and isinstance(body, dict) else None
    return by_name["names"] if by_name and by_name["strict"] else None


def _selected(selector: pl.Expr, schema: Schema, keys: Sequence[str] | None) -> list[str]:
    rows = pl.LazyFrame(schema=schema)
    if keys is None:
        return rows.select(selector).collect_schema().names()
    # Inside `agg`, some kinds of selector pass over the keys and some do not.
    groups = rows.group_by(pl.lit(0).alias(key) for key in keys or ["__cmr_all"])
    names = groups.agg(selector.name.prefix(_SELECTED)).collect_schema()
    return [name.removeprefix(_SELECTED) for name in names if name.startswith(_SELECTED)]


def _function_names(function: Tree) -> list[str]:
    """Such as `["StringExpr", "Contains"]`."""
    name, inner = _kind(function["function"])
    return [name, _kind(inner)[0]] if name == "Boolean" or name.endswith("Expr") else [name]


def _is_constant(node: Tree) -> bool:
    kind = _kind(node)[0]
    if kind in ("Alias", "Cast") or (kind == "Agg" and "Implode" in node[kind]):
        return all(map(_is_constant, _inputs(node))) and not _find(node, "Column")
    return kind == "Literal"


def _is_total(kind: str, body: Any, schema: Schema | None) -> bool:
    """Whether a node gives an answer for all values of its inputs."""
    if kind == "Function":
        names = _function_names(body)
        constants = names[-1] in ("Contains", "Slice") and all(map(_is_constant, body["input"][1:]))
        return (constants and "StringExpr" in names) or not _TOTAL_FUNCTIONS.isdisjoint(names)
    if kind == "Cast" and "Literal" in body["dtype"]:
        source, target = (
            (schema or {}).get(_column_in(body["expr"]) or ""),
            body["dtype"]["Literal"],
        )
        widens = source is not None and (
            (source.is_numeric() and target in ("Float64", "Float32", "String"))
            or (source in _NARROW_INTEGERS and target in ("Int64", "Int128"))
        )
        return widens or body["options"] != "Strict" or _is_constant(body["expr"])
    if kind == "Agg":
        return "Item" not in body
    return kind in ("Column", "Literal", "Len", "Alias", "Ternary", "Filter")


def _is_elementwise(function: Tree) -> bool:
    bare = _built({"Function": function | {"input": [{"Column": "x"} for _ in function["input"]]}})
    try:
        return bare.polars.meta.is_row_separable() and bare.polars.meta.is_length_preserving()
    except pl.exceptions.PolarsError:
        return False
