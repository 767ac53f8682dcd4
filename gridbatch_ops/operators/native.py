"""The steps that Polars does row by row, inside whichever task has the rows."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import ClassVar

import polars as pl

from cmr.dataflow.builder import Builder, Demand, Node, Stream
from cmr.errors import UsageError
from cmr.frames.schemas import side_by_side
from cmr.shipping.capture import Captured
from cmr.task.context import Task
from gridbatch_ops.operators.base import Frames, Operator, key_of, polars_errors, require
from gridbatch_ops.operators.expressions import columns_read, output_names, require_row_by_row


@dataclass(frozen=True)
class Transform:
    """A native step apart from its place in the graph. This is what travels to the tasks."""

    verb: str
    expressions: Captured[list[pl.Expr]]

    def on(self, frame: pl.LazyFrame) -> pl.LazyFrame:
        result: pl.LazyFrame = getattr(frame, self.verb)(*self.expressions.load())
        return result

    def check(self, schema: pl.Schema) -> None:
        expressions = self.expressions.load()
        require_row_by_row(self.verb, expressions, schema)
        if self.verb == "select" and all(e.meta.is_scalar(schema=schema) for e in expressions):
            raise UsageError("select needs an expression that reads a column. Use with_columns.")

    def __call__(self, frames: Frames, task: Task) -> Frames:
        checked = False
        for frame in frames:
            if frame.width:
                with polars_errors(self.verb):
                    if not checked:
                        self.check(frame.schema)
                    checked, frame = True, self.on(frame.lazy()).collect(engine="in-memory")
            yield frame


class Native(Operator):
    """A step that keeps the index while it leaves the key alone, under whatever names."""

    def renamed_key(self, key: Sequence[str], schema: pl.Schema | None) -> Sequence[str] | None:
        return key

    def key(self, builder: Builder) -> tuple[str, ...] | None:
        return self._follow(builder, key_of(builder, self.inputs[0]))

    def carrying_layout(self, builder: Builder, stream: Stream) -> Stream:
        columns = self._follow(builder, stream.layout and stream.layout.columns)
        return replace(stream, layout=stream.layout.changed(columns=columns) if columns else None)

    def _follow(self, builder: Builder, key: Sequence[str] | None) -> tuple[str, ...] | None:
        renamed = self.renamed_key(key, builder.schemas[self.inputs[0]]) if key else None
        return tuple(renamed) if renamed else None


class Expressions(Native):
    verb: ClassVar[str]

    def __init__(self, source: Node, expressions: list[pl.Expr]) -> None:
        require_row_by_row(self.verb, expressions, None)
        self.inputs = (source,)
        self.expressions = expressions
        self.transform = Transform(self.verb, Captured(expressions, self.verb))

    def schema(self, builder: Builder, *inputs: pl.Schema) -> pl.Schema:
        with polars_errors(self.verb):
            schema = self.transform.on(pl.LazyFrame(schema=inputs[0])).collect_schema()
            self.transform.check(inputs[0])
        return schema

    def compile(self, builder: Builder, inputs: list[Stream], demand: Demand) -> Stream:
        name = f"{self.verb} {', '.join(map(str, self.expressions))}"
        return self.carrying_layout(builder, inputs[0].then(name, self.transform))


class Filter(Expressions):
    verb = "filter"

    def demands(self, builder: Builder, demand: Demand) -> list[Demand]:
        # A source would call a user's function once more, and match a selector to other columns.
        hints = [e for e in self.expressions if columns_read([e]) and "python_udf" not in str(e)]
        needed = demand.needing(columns_read(self.expressions))
        return [replace(needed, filters=(*demand.filters, *hints))]


class Select(Expressions):
    verb = "select"

    def renamed_key(self, key: Sequence[str], schema: pl.Schema | None) -> Sequence[str] | None:
        names: dict[str, str] = {}
        for expression in self.expressions:
            if (plain := expression.meta.undo_aliases()).meta.is_column():
                names[plain.meta.output_name()] = expression.meta.output_name()
            elif expression.meta.is_column_selection():
                everything = key if expression.meta.eq(pl.all()) else ()
                names |= {name: name for name in output_names(expression, schema) or everything}
        return [names[name] for name in key] if names.keys() >= set(key) else None

    def demands(self, builder: Builder, demand: Demand) -> list[Demand]:
        plain = all(expression.meta.is_column() for expression in self.expressions)
        columns, filters = columns_read(self.expressions), demand.filters if plain else ()
        return [replace(demand, columns=columns, exact=True, filters=filters)]


class WithColumns(Expressions):
    verb = "with_columns"

    def renamed_key(self, key: Sequence[str], schema: pl.Schema | None) -> Sequence[str] | None:
        outputs = [output_names(expression, schema) for expression in self.expressions]
        return None if any(names is None or set(names) & set(key) for names in outputs) else key

    def demands(self, builder: Builder, demand: Demand) -> list[Demand]:
        read = columns_read(self.expressions)
        if read is None or demand.columns is None:
            return [replace(demand, columns=None, filters=())]
        made = {expression.meta.output_name() for expression in self.expressions}
        return [replace(demand, columns=demand.columns - made | read, filters=())]


@dataclass(eq=False)
class Rename(Native):
    """Renames columns, and drops those whose new name is `None`."""

    inputs: tuple[Node] = field()
    names: Mapping[str, str | None]

    @property
    def verb(self) -> str:
        return "drop" if None in self.names.values() else "rename"

    def renamed_key(self, key: Sequence[str], schema: pl.Schema | None) -> Sequence[str] | None:
        renamed = [new for name in key if (new := self.names.get(name, name)) is not None]
        return renamed if len(renamed) == len(key) else None

    def schema(self, builder: Builder, *inputs: pl.Schema) -> pl.Schema:
        require(self.names, inputs[0], self.verb)
        return _renamed(self.verb, self.names, inputs[0].to_frame()).schema

    def demands(self, builder: Builder, demand: Demand) -> list[Demand]:
        schema, columns = builder.schemas[self.inputs[0]], demand.columns
        if schema:
            kept = list(builder.schemas[self] or ())
            old_names = {self.names.get(name, name): name for name in schema}
            columns = frozenset(old_names[name] for name in demand.pick(kept))
        elif self.verb == "rename" and columns is not None:
            columns = columns.difference(self.names.values()).union(self.names)
        else:  # Only the frames can say whether it has them, or anything else.
            columns = None
        return [replace(demand, columns=columns, filters=())]

    def compile(self, builder: Builder, inputs: list[Stream], demand: Demand) -> Stream:
        step = partial(_rename_all, self.verb, self.names, builder.schemas[self.inputs[0]])
        what = ", ".join(
            old if new is None else f"{old} to {new}" for old, new in self.names.items()
        )
        return self.carrying_layout(builder, inputs[0].then(f"{self.verb} {what}", step))


def _rename_all(
    verb: str, names: Mapping[str, str | None], schema: pl.Schema | None, frames: Frames, task: Task
) -> Iterator[pl.DataFrame]:
    for frame in frames:
        if schema:  # A column that was replaced without being read has moved to the end.
            present = set(frame.columns)
            frame = side_by_side(frame[name] for name in schema if name in present)
        elif frame.width:
            require(names, frame.columns, verb)
        yield _renamed(verb, names, frame) if frame.width else frame


def _renamed(verb: str, names: Mapping[str, str | None], frame: pl.DataFrame) -> pl.DataFrame:
    columns = [c.alias(new) for c in frame if (new := names.get(c.name, c.name)) is not None]
    if not columns:
        raise UsageError("drop: a table needs at least one column.")
    return side_by_side(columns)
