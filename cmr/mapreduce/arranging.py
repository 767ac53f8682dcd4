"""A dataset's `distinct`, `sample` and `shuffle`, by way of a round or of a table's steps."""

import pickle
from collections.abc import Iterator
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from cmr.lowering.lower import lower
from cmr.lowering.stages import Pipeline, Stages
from cmr.plan.nodes import Apply, Node, Schema, node
from cmr.shipping.capture import freeze
from cmr.shipping.digests import Digester
from cmr.task.context import Task

if TYPE_CHECKING:
    import polars as pl

RECORD, DIGEST = "record", "digest"
_BATCH_BYTES = 4 << 20
_OVERHEAD_BYTES = 64


def as_key(record: Any) -> Any:
    """Lists, dicts and sets are no keys, so each has a stand-in that is equal just when it is."""
    if isinstance(record, dict):
        return "dict", frozenset((key, as_key(value)) for key, value in record.items())
    if isinstance(record, list | tuple):
        return "list" if isinstance(record, list) else "tuple", *map(as_key, record)
    return frozenset(record) if isinstance(record, set) else record


def keyed_by_itself(record: Any) -> Iterator[tuple[Any, Any]]:
    key = as_key(record)
    yield key, None if key is record else record


def first(values: list[Any]) -> Any:
    return values[0]


def record_of(pair: tuple[Any, Any]) -> Any:
    return pair[0] if pair[1] is None else pair[1]


@node
class PickledRecords(Node):
    """A table with a row for each record."""

    with_digests: bool
    """Equal records have one digest, though their pickles may differ."""

    def __str__(self) -> str:
        return ""

    @cached_property
    def tabular(self) -> bool:
        return True

    @cached_property
    def schema(self) -> Schema:
        import polars as pl

        return dict.fromkeys([RECORD, DIGEST][: 1 + self.with_digests], pl.Binary())


@lower.register
def _pickled(node: PickledRecords, inputs: list[Pipeline], stages: Stages) -> Pipeline:
    (rows,) = inputs
    return rows.as_table("", partial(_as_frames, node.schema), rereadable=rows.rereadable)


def _as_frames(schema: Schema, records: Iterator[Any], task: Task) -> Iterator["pl.DataFrame"]:
    import polars as pl

    columns, size = {name: list[bytes]() for name in schema}, 0
    for record in records:
        columns[RECORD].append(data := freeze(record))
        if DIGEST in columns:
            columns[DIGEST].append(Digester().of(record)[:8])
        if (size := size + len(data) + _OVERHEAD_BYTES) >= min(
            _BATCH_BYTES, task.budget_bytes // 32
        ):
            yield pl.DataFrame(columns, schema)
            columns, size = {name: [] for name in schema}, 0
    yield pl.DataFrame(columns, schema)


def sampled(records: Node, n: int | None, fraction: float | None, seed: int | None) -> Node:
    from cmr.plan import sampling  # It imports Polars.

    rows = PickledRecords((records,), not sampling.has_fixed_order(records))
    return Apply((sampling.sampled(rows, n, fraction, seed, DIGEST),), "", _as_records)


def shuffled(records: Node, seed: int | None) -> Node:
    from cmr.plan import sampling

    rows = PickledRecords((records,), not sampling.has_fixed_order(records))
    return Apply((sampling.shuffled(rows, seed, DIGEST),), "", _as_records)


def _as_records(frames: Iterator["pl.DataFrame"], task: Task) -> Iterator[Any]:
    for frame in frames:
        yield from map(pickle.loads, frame[RECORD].to_list())
