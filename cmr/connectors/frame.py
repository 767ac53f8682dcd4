"""A frame from the submitter's memory."""

import copy
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, Self

import polars as pl

from cmr.connectors.interfaces import Pushdown, Reader, pick
from cmr.connectors.submission import Submission
from cmr.frames.batches import decode, encode, size_of, slices
from cmr.services.interfaces import Span
from cmr.task.context import Part, this_task
from cmr.words import several

_LARGEST_PART_BYTES = 32 << 20


@dataclass(eq=False)
class HeldFrame:
    """Wraps a frame, since a node's arguments must be hashable and a frame is not."""

    frame: pl.DataFrame


class FrameReader(Reader):
    rereadable = True
    _spans: list[Span]

    def __init__(self, job: Submission, held: HeldFrame) -> None:
        self._frame = held.frame
        # Cached, since every rule asks for these at every scan of the frame.
        self._schema, self._size_bytes = held.frame.schema, size_of(held.frame)

    def __getstate__(self) -> dict[str, Any]:
        return {"_spans": vars(self).get("_spans")}

    def __str__(self) -> str:
        return f"{several(self._frame.height, 'row')} from memory"

    def schema(self) -> pl.Schema:
        return self._schema

    def size_bytes(self) -> int:
        return self._size_bytes

    def share_of(self, columns: Collection[str]) -> float:
        return size_of(self._picked(columns)) / max(self.size_bytes(), 1)

    def prepared(self, job: Submission, pushdown: Pushdown) -> Self:
        reader = copy.copy(self)
        reader._frame = frame = self._picked(pushdown.columns)
        reader._schema, reader._size_bytes = frame.schema, size_of(frame)
        part_bytes = min(job.sizing.split_bytes(reader._size_bytes), _LARGEST_PART_BYTES)
        pieces = [encode(piece) for piece in list(slices(frame, part_bytes)) or [frame]]
        url = job.attach(lambda: b"".join(pieces))
        reader._spans = [Span(url, *e) for e in pairwise(accumulate(map(len, pieces), initial=0))]
        reader.split_count = len(pieces)
        return reader

    def splits(self, columns: Any, predicate: Any, limit: Any) -> list[Part]:
        return [Part(span, f"part {n} of a frame") for n, span in enumerate(self._spans)]

    def read(self, split: Span) -> Iterator[pl.DataFrame]:
        yield decode(this_task().store.get(split))

    def _picked(self, columns: Collection[str] | None) -> pl.DataFrame:
        frame = self._frame
        return frame[:, pick(self._schema, columns)] if frame.width else frame
