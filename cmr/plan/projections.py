"""The steps that Polars does row by row, inside whichever task has the rows."""

import math
from collections.abc import Collection, Iterable
from functools import cached_property
from typing import ClassVar

import polars as pl

from cmr.errors import UsageError
from cmr.expressions.expression import Expression, column
from cmr.expressions.predicates import comparison
from cmr.expressions.terms import Length, length_of
from cmr.frames.checks import polars_errors, require
from cmr.frames.framing import NO_COLUMN
from cmr.plan.nodes import Node, SameRows, Schema, Size, listed, node

_SELECTIVITIES = {"==": 0.1, "in": 0.1, "like": 0.1, "between": 0.2}


@node
class Projection(Node):
    """A step that changes the columns. Nearly all keep every row."""

    row_by_row = True

    def source_of(self, name: str) -> Expression | None:
        """One of its columns in terms of its input's, if that is known."""
        raise NotImplementedError

    def renamed(self, names: Collection[str] | None) -> tuple[str, ...] | None:
        """What those columns of its input are now called, if all are still there unchanged."""
        if names is None:
            return None
        sources = ((new, self.source_of(new)) for new in [*self._made(), *names])
        copies = {source.copies: new for new, source in sources if source}
        return tuple(copies[name] for name in names) if copies.keys() >= set(names) else None

    def _made(self) -> Iterable[str]:
        return ()

    @property
    def only_copies(self) -> bool:
        return True

    @property
    def takes_displaced(self) -> bool:
        return True

    @cached_property
    def all_seen(self) -> bool:
        return self.input.all_seen

    @cached_property
    def indexed_by(self) -> tuple[str, ...] | None:
        return self.renamed(self.input.indexed_by)

    @cached_property
    def size(self) -> Size:
        before, after = len(self.input.columns), len(self.columns)
        size = self.input.size
        return size._replace(bytes=size.bytes * after / before) if before and after else size

    @property
    def calls_user(self) -> bool:
        return False


@node
class Evaluates(Node):
    """A step that is given as expressions."""

    expressions: tuple[Expression, ...]

    verb: ClassVar[str]

    def __str__(self) -> str:
        return f"{self.verb} {listed(self.expressions)}"

    @cached_property
    def named(self) -> dict[str, Expression]:
        return {e.name: e for e in self.expressions if e.name is not None}

    @property
    def all_named(self) -> bool:
        return len(self.named) == len(self.expressions)

    @property
    def calls_user(self) -> bool:
        return any(expression.calls_user for expression in self.expressions)

    @property
    def has_selectors(self) -> bool:
        return any(e.columns is None and not e.is_selector for e in self.expressions)


@node
class Computed(Evaluates, Projection):
    @cached_property
    def all_seen(self) -> bool:
        return bool(self.schema) or (
            self.all_named and (self.verb == "select" or self.input.all_seen)
        )

    def _made(self) -> Iterable[str]:
        return self.named

    @property
    def only_copies(self) -> bool:
        return all(expression.copies is not None for expression in self.expressions)

    @property
    def can_raise(self) -> bool:
        return any(e.can_raise(self.input.schema, overflow=False) for e in self.expressions)


@node
class Select(Computed):
    verb = "select"

    @cached_property
    def schema(self) -> Schema | None:
        return self.input.schema and checked(self.verb, self.expressions, self.input.schema)

    @cached_property
    def columns(self) -> Collection[str]:
        everything = any(expression.is_wildcard for expression in self.expressions)
        return self.schema or dict.fromkeys(
            [*(self.input.columns if everything else ()), *self.named]
        )

    @cached_property
    def drops_rows(self) -> bool:
        """As `select(col("x").drop_nulls())` does."""
        return any(e.copies is None and length_of(e) is Length.ANY for e in self.expressions)

    @property
    def takes_displaced(self) -> bool:
        return not self.drops_rows

    @property
    def only_selects_or_names(self) -> bool:
        return all(e.name is not None or e.is_selector for e in self.expressions)

    def source_of(self, name: str) -> Expression | None:
        everything = name not in self.named and any(e.is_wildcard for e in self.expressions)
        others_named = len(self.named) == len(self.expressions) - 1
        return column(name) if everything and others_named else self.named.get(name)


@node
class WithColumns(Computed):
    verb = "with_columns"

    @cached_property
    def schema(self) -> Schema | None:
        schema = self.input.schema
        return schema and {**schema, **checked(self.verb, self.expressions, schema)}

    @cached_property
    def columns(self) -> Collection[str]:
        return self.schema or dict.fromkeys([*self.input.columns, *self.named])

    def source_of(self, name: str) -> Expression | None:
        return self.named.get(name) or (column(name) if self.all_named else None)


@node
class Rename(Projection):
    """It drops the columns whose new name is `None`. With a schema, it becomes a `Select`."""

    names: tuple[tuple[str, str | None], ...]
    strict: bool = True
    """False if they need not exist, or once they are known to, so that they need not be read."""
    optional: bool = False
    """They may not exist."""

    def __str__(self) -> str:
        return f"{self.verb} {listed(a if b is None else f'{a} to {b}' for a, b in self.names)}"

    @property
    def verb(self) -> str:
        return "drop" if any(new is None for _, new in self.names) else "rename"

    @cached_property
    def schema(self) -> Schema | None:
        schema = self.input.schema
        return schema and {
            n: schema[o] for o, n in renaming(self.names, schema, self.strict).items()
        }

    @cached_property
    def columns(self) -> Collection[str]:
        old = dict.fromkeys([*self.input.columns, *(() if self.optional else self._new)])
        new = (self._new.get(name, name) for name in old)
        return self.schema or dict.fromkeys(name for name in new if name is not None)

    def source_of(self, name: str) -> Expression | None:
        old = self._old.get(name, None if name in self._new else name)
        unsure = self.optional and name in self._old
        return None if old is None or unsure else column(old)

    def _made(self) -> Iterable[str]:
        return self._old

    @cached_property
    def _new(self) -> dict[str, str | None]:
        return dict(self.names)

    @cached_property
    def _old(self) -> dict[str, str]:
        return {new: old for old, new in self.names if new is not None}


@node
class Prune(Projection):
    """It keeps those of the wanted columns that it finds, or else a blank one for the height."""

    wanted: frozenset[str] | None
    required: frozenset[str] = frozenset()

    def __str__(self) -> str:
        return "" if self.wanted is None else f"keep {listed(sorted(self.wanted)) or 'no columns'}"

    @cached_property
    def schema(self) -> Schema | None:
        schema = self.input.schema
        return schema and ({name: schema[name] for name in self._kept} or {NO_COLUMN: pl.Null()})

    @cached_property
    def columns(self) -> Collection[str]:
        return self.schema or self._kept

    def source_of(self, name: str) -> Expression | None:
        return column(name) if self.wanted is None or name in self.wanted else None

    @property
    def _kept(self) -> Collection[str]:
        return dict.fromkeys(name for name in self.input.columns if self.source_of(name))


@node
class Filter(Evaluates, SameRows):
    verb = "filter"
    row_by_row = True

    @property
    def drops_rows(self) -> bool:
        return True

    @cached_property
    def schema(self) -> Schema | None:
        if self.input.schema:
            checked(self.verb, self.expressions, self.input.schema)
        return self.input.schema

    @cached_property
    def size(self) -> Size:
        return self.input.size.times(selectivity(self.expressions))

    @property
    def takes_displaced(self) -> bool:
        return True

    @property
    def can_raise(self) -> bool:
        return any(expression.can_raise(self.input.schema) for expression in self.expressions)


def selectivity(predicates: Collection[Expression]) -> float:
    forms = (c.operator if (c := comparison(p)) else "like" * p.matches_text for p in predicates)
    return max(math.prod(_SELECTIVITIES.get(form, 0.4) for form in forms), 0.001)


def checked(verb: str, expressions: Collection[Expression], schema: Schema) -> Schema:
    """What the expressions of a step give."""
    outputs: dict[str, pl.DataType] = {}
    with polars_errors(verb):
        for expression in expressions:
            for name, dtype in expression.outputs(schema).items():
                if verb == "filter" and dtype not in (pl.Boolean, pl.Null):
                    raise UsageError(f"filter: {expression} gives {dtype}, and not true or false.")
                if verb != "filter" and name in outputs:
                    raise UsageError(f"{verb}: two columns would be named {name!r}. Rename one.")
                outputs[name] = dtype
        if verb == "select" and not (any(e.reads_rows for e in expressions) and outputs):
            raise UsageError("A table needs at least one column, and this select or drop has none.")
    return outputs


def renaming(
    names: Iterable[tuple[str, str | None]], columns: Collection[str], strict: bool
) -> dict[str, str]:
    """For each column that stays, its new name."""
    changes = dict(names)
    if strict:
        require(changes, columns, "drop" if None in changes.values() else "rename")
    kept = {old: new for old in columns if (new := changes.get(old, old)) is not None}
    if len(set(kept.values())) < len(kept):
        clash = next(new for new in kept.values() if list(kept.values()).count(new) > 1)
        raise UsageError(f"Two columns would be named {clash!r}. Rename one first.")
    if not kept and strict:
        raise UsageError("drop: a table needs at least one column.")
    return kept or {next(iter(columns)): NO_COLUMN}
