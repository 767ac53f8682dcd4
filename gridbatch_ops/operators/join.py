"""Join: deciding what must move, and shaping the matched rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import polars as pl

from cmr.dataflow.builder import Builder, Demand, Node, Stream
from cmr.errors import UsageError
from cmr.frames.schemas import side_by_side
from cmr.task.context import Task
from gridbatch_ops.operators.base import Frames, key_of, names_of, require
from gridbatch_ops.operators.calling import Calling
from gridbatch_ops.operators.distribute import can_place, distributed, keeps_together
from gridbatch_ops.operators.functions import LinedUp, UserFunction
from gridbatch_ops.operators.matching import HELD, STREAMED, Keep, Matcher, key_type, look_alike
from gridbatch_ops.operators.sides import Paired, for_many_readers, merged, share_out
from gridbatch_ops.storage.manifest import Index

HOWS = ("inner", "left", "right", "full", "semi", "anti")
_BROADCAST_BYTES = 64 << 20
_LARGEST_CHUNK_BYTES = 2 << 30
Columns = tuple[str, ...]


@dataclass(eq=False)
class Join(Calling):
    inputs: tuple[Node, Node] = field()
    function: UserFunction | None = field()
    on: tuple[Columns, Columns] | None
    how: str
    together: bool

    def key(self, builder: Builder) -> Columns | None:
        key = key_of(builder, self.inputs[0])
        kept = not self.function and self.how not in ("right", "full")
        return key if kept and key and set(key) <= set(self._on(builder)[0]) else None

    def schema(self, builder: Builder, *inputs: pl.Schema) -> pl.Schema:
        on = self._on(builder)
        for names, schema in zip(on, inputs, strict=True):
            require(names, schema, "join")
        for left, right in zip(*on, strict=True):
            key_type(inputs[0][left], inputs[1][right], left, right)
        if self.function:
            return pl.Schema()
        return _merge(self.how, on, inputs[0].to_frame(), inputs[1].to_frame()).schema

    def demands(self, builder: Builder, demand: Demand) -> list[Demand]:
        schemas = [builder.schemas[node] for node in self.inputs]
        wanted = [Demand(ordered=False)] * 2 if self.function else share_out(demand, *schemas)
        if self.how in ("semi", "anti"):
            wanted[1] = Demand(frozenset(), ordered=False)
        return [side.needing(on) for side, on in zip(wanted, self._on(builder), strict=True)]

    def compile(self, builder: Builder, inputs: list[Stream], demand: Demand) -> Stream:
        inputs = self.narrowed(builder, inputs, demand)
        on, together = self._on(builder), self.together and demand.ordered
        streams, held, broadcast, decision = self._arrange(builder, inputs, on, together)
        streamed = 1 - held
        lone = (self.how in ("left", "full", "anti"), self.how in ("right", "full"))
        keep = Keep(self.how not in ("semi", "anti"), lone[streamed], lone[held])
        index = None if broadcast else streams[streamed].layout
        by_user = index.columns if index and index.partitioner else ()
        matcher = Matcher(on[streamed], on[held], keep, together, broadcast, by_user)
        line = f"{self.how} join on {', '.join(on[0])}: {decision}"
        flow = Paired(streams[streamed].flow, streams[held].flow, broadcast, matcher, line)
        layout = (
            streams[0].layout
            if self.how not in ("right", "full") and (held or not broadcast)
            else None
        )
        size_bytes = sum(stream.size_bytes for stream in inputs)
        sides = (HELD, STREAMED) if held == 0 else (STREAMED, HELD)
        rows = Stream(flow, size_bytes, layout, streams[streamed].parts)
        if self.function:
            return self.called(builder, rows.then("", partial(_lined_up, self.how, sides)), "call")
        return rows.then("", partial(_merged_rows, self.how, on, sides))

    def _on(self, builder: Builder) -> tuple[Columns, Columns]:
        if self.on:
            return self.on
        left, right = (key_of(builder, node) for node in self.inputs)
        if not left or left != right:
            raise UsageError("join needs on=, unless both tables are indexed by the same columns.")
        return left, right

    def _arrange(
        self, builder: Builder, inputs: list[Stream], on: Sequence[Columns], together: bool
    ) -> tuple[list[Stream], int, bool, str]:
        """The two streams, which of them is held, whether it is broadcast, and why."""
        smaller = (
            1 if self.how in ("semi", "anti") else int(inputs[1].size_bytes <= inputs[0].size_bytes)
        )
        layouts = [
            _seen_from_both(stream.layout, on[side], on) for side, stream in enumerate(inputs)
        ]
        schemas = [builder.schemas[node] for node in self.inputs]
        layouts = [None if pair and _told_apart(pair, schemas) else pair for pair in layouts]
        if layouts[0] and layouts[1] and _agree(layouts[0][1], layouts[1][1]):
            return inputs, smaller, False, "both sides are laid out alike, so nothing moves"

        note = ""
        for held in (smaller, 1 - smaller):
            name, other = ("left", "right")[held], inputs[1 - held]
            asked = bool(inputs[held].layout and inputs[held].layout.everywhere)
            small = _is_small(builder, inputs[held], other)
            allowed = self.how in (("inner", "right"), ("inner", "left", "semi", "anti"))[held]
            if allowed and (asked or (small and held == smaller)):
                if asked or not together or keeps_together(other, on[1 - held]):
                    streams = list(inputs)
                    streams[held] = for_many_readers(builder, self, inputs[held])
                    return streams, held, True, f"broadcast the {name} side"
                note = f" (together=False would broadcast the small {name} side)"

        total_bytes = sum(stream.size_bytes for stream in inputs)
        count = builder.partitions(total_bytes)
        targets, moved = [Index(columns=columns, chunks=count) for columns in on], "both sides"
        for side in (smaller, 1 - smaller):  # The larger comes last, and so wins.
            pair = layouts[side]
            if (
                pair
                and can_place(pair[0])
                and (all(schemas) or not pair[0].partitioner)
                and total_bytes // pair[0].chunks <= _LARGEST_CHUNK_BYTES
            ):
                targets, moved = pair, f"the {('right', 'left')[side]} side only"
        streams = [
            distributed(builder, s, t, " for a join") for s, t in zip(inputs, targets, strict=True)
        ]
        return streams, smaller, False, f"distribute {moved}{note}"


def _is_small(builder: Builder, held: Stream, other: Stream) -> bool:
    """Each slot reads a broadcast side once. That must be little, or less than a shuffle moves."""
    cheap_bytes = max(_BROADCAST_BYTES, other.size_bytes // builder.slots)
    return held.size_bytes <= min(cheap_bytes, builder.settings.planned_budget_bytes // 16)


def join_keys(on: Any, left_on: Any, right_on: Any, how: str) -> tuple[Columns, Columns] | None:
    if how not in HOWS:
        raise UsageError(f"how is one of {', '.join(HOWS)}, not {how!r}.")
    if left_on is None and right_on is None:
        return None if on is None else (names_of(on, "on"), names_of(on, "on"))
    left, right = names_of(left_on, "left_on"), names_of(right_on, "right_on")
    if on is not None or len(left) != len(right):
        raise UsageError("join takes on=, or else left_on= and right_on= of one length.")
    return left, right


def _seen_from_both(
    layout: Index | None, own: Columns, on: Sequence[Columns]
) -> list[Index] | None:
    """One side's layout in the column names of each side, if it is by join keys alone."""
    if layout is None or not set(layout.columns) <= set(own):
        return None
    positions = [own.index(name) for name in layout.columns]
    return [layout.changed(columns=tuple(names[p] for p in positions)) for names in on]


def _told_apart(pair: list[Index], schemas: list[pl.Schema | None]) -> bool:
    """Whether a user's partitioner would see equal keys in different forms, such as 1 and 1.0."""
    left, right = schemas
    if not (pair[0].partitioner and left and right):
        return False
    columns = zip(pair[0].columns, pair[1].columns, strict=True)
    return not all(look_alike(left[a], right[b]) for a, b in columns)


def _agree(first: Index, second: Index) -> bool:
    return first.columns == second.columns and first.places_like(second)


def _side(frame: pl.DataFrame, prefix: str) -> pl.DataFrame:
    own = (column for column in frame if column.name.startswith(f"{prefix}:"))
    return side_by_side(column.alias(column.name[len(prefix) + 1 :]) for column in own)


def _lined_up(how: str, sides: tuple[str, str], frames: Frames, task: Task) -> Iterator[LinedUp]:
    for frame in (frame for frame in frames if frame.height):
        absent = pl.repeat(False, frame.height, eager=True)
        present = [frame.get_column(side, default=absent).fill_null(False) for side in sides]
        yield LinedUp([_side(frame, side) for side in sides], () if how == "inner" else present)


def _merged_rows(
    how: str, on: Sequence[Columns], sides: tuple[str, str], frames: Frames, task: Task
) -> Frames:
    for frame in frames:
        left, right = (_side(frame, side) for side in sides)
        # With a side of unknown schema, an empty result has none either.
        known = (left.width or how in ("right", "full")) and (
            right.width or how not in ("inner", "right")
        )
        yield _merge(how, on, left, right) if known else pl.DataFrame()


def _merge(
    how: str, on: Sequence[Columns], left: pl.DataFrame, right: pl.DataFrame
) -> pl.DataFrame:
    """The columns that Polars would give."""
    if how in ("semi", "anti"):
        return left
    lefts = [column for column in left if how != "right" or column.name not in on[0]]
    rights = [column for column in right if how in ("right", "full") or column.name not in on[1]]
    return merged(lefts, rights)
