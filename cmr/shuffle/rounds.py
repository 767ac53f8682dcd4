"""Compiling a shuffle: one round, or two when one would cost too many requests."""

import math
import operator
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import polars as pl

from cmr.dataflow.builder import MAX_PARTITIONS, Builder, Stream
from cmr.errors import UsageError
from cmr.shuffle.builtin_hash import hash_by_value
from cmr.shuffle.spills import Partitions, Route, Scatter, spill_bytes
from cmr.task.context import USER_ERRORS, Task
from cmr.task.failures import show

ONE_ROUND_SEGMENTS = 200_000
_HEADROOM = 1.05  # A task that gets a little more than its share should still need one spill.
_FINAL = "__cmr_final"


@dataclass(frozen=True)
class Relay:
    """The shape of a two-round shuffle.

    The first round sends each row towards a group of `fan` partitions. Map tasks are cut into
    bands of neighbours, so that each group's rows are shared by several tasks and stay in order.
    """

    fan: int
    groups: int
    bands: int


def relay_for(spills: int, full_spills: int, partitions: int) -> Relay | None:
    """Each task of the second round gets what fills one spill, however small the first's were."""
    if spills * partitions <= ONE_ROUND_SEGMENTS or partitions < 16:
        return None
    fan = math.isqrt(partitions - 1) + 1
    groups = -(-partitions // fan)
    return Relay(fan, groups, bands=min(-(-full_spills // groups), MAX_PARTITIONS // groups))


def shuffle(
    builder: Builder, stream: Stream, route: Route, partitions: int, why: str
) -> Partitions:
    per_spill = spill_bytes(builder.settings.planned_budget_bytes, builder.access.url)
    full_spills = math.ceil(stream.size_bytes / per_spill * _HEADROOM) or 1
    flow, line = stream.flow, f"shuffle {why} into {partitions} partitions"
    if relay := relay_for(max(stream.parts or 1, full_spills), full_spills, partitions):
        count = relay.groups * relay.bands
        first = Scatter(flow, _TowardsGroup(route, relay), relay.groups)
        stage = builder.add_stage("map", first, flow, f"{line}, round 1 of 2", partitions=count)
        flow, route, line = Partitions(stage, count), _to_final, f"{line}, round 2 of 2"
    last = Scatter(flow, route, relay.fan if relay else None)
    stage = builder.add_stage("map", last, flow, line, partitions=partitions)
    return Partitions(stage, partitions)


@dataclass
class _TowardsGroup:
    route: Route
    relay: Relay

    def __call__(self, frame: pl.DataFrame, task: Task) -> tuple[pl.DataFrame, pl.Series]:
        frame, final = self.route(frame, task)
        band = task.id.number * self.relay.bands // task.request.task_count
        labelled = frame.with_columns(final.cast(pl.UInt32).alias(_FINAL))
        return labelled, final // self.relay.fan * self.relay.bands + band


def _to_final(frame: pl.DataFrame, task: Task) -> tuple[pl.DataFrame, pl.Series]:
    return frame.drop(_FINAL), frame[_FINAL]


def ask_partitioner(
    partitioner: Callable[[Any, int], Any],
    keys: Iterable[Any],
    count: int,
    fail: Callable[[Any, BaseException], object],
) -> pl.Series:
    def answers() -> Iterator[int]:
        for key in keys:
            try:
                answer = partitioner(key, count)
            except USER_ERRORS as error:
                fail(key, error)
            if not hasattr(answer, "__index__") or not 0 <= answer < count:
                raise UsageError(
                    f"The partitioner gave {show(answer)} for the key {show(key)}. "
                    f"It must give a whole number from 0 to {count - 1}."
                )
            yield operator.index(answer)

    with hash_by_value():
        return pl.Series(list(answers()), dtype=pl.UInt32)
