"""The first pass over JSON Lines files, which finds one schema that holds every row."""

from collections.abc import Mapping

import polars as pl

from cmr.errors import DataError
from cmr.formats.blocks import Places, table_block_bytes
from cmr.formats.json.decoder import Decoder
from cmr.formats.json.parser import JsonParser, LineBatch
from cmr.formats.json.rows import MAX_FIELDS, Reject, field_names, frames_of
from cmr.formats.splits import Split
from cmr.frames.inference import Inference
from cmr.frames.nesting import Path, nested_types
from cmr.frames.schemas import conform
from cmr.task.context import Task

_LINES_TO_LEARN_FROM = 100


class _Learner:
    """Widens a schema by the lines that do not yet fit it."""

    def __init__(self, parser: JsonParser) -> None:
        self._parser = parser
        self._names: set[str] = set()
        self.inference, self._decoder = Inference(), Decoder({})

    def study(self, lines: LineBatch, places: Places) -> None:
        end, count = 0, _LINES_TO_LEARN_FROM
        while end < len(lines.raw):
            at = self._decoder.first_misfit(lines.utf8, end) if lines.utf8 else end
            if at is None:
                return
            self._learn(lines.some(at, count), places)
            end, count = at + count, 2 * count  # Some lines will never fit.

    def _learn(self, lines: LineBatch, places: Places) -> None:
        # Skips are counted by the second pass. Where there can be none, fail now.
        reject: Reject = (lambda *_: None) if places.task.may_skip else places.reject
        written, rows = self._parser.written, self._parser.rows(lines, reject)
        for row in rows:  # A stated column keeps its place, but has no say in its type.
            row.record.update(dict.fromkeys(written.keys() & row.record.keys()))
            field_names(row.record, self._names)
        if len(self._names) > MAX_FIELDS:
            raise too_many_fields(places.split.file.name)
        for row, frame in frames_of(rows, lambda frame: frame, reject):
            types = {n: written.get(n, t) for n, t in frame.schema.items() if n in self._names}
            self._widen(conform(frame, types), places, row.line)

    def _widen(self, frame: pl.DataFrame, places: Places, line: int) -> None:
        try:
            self.inference.add(frame)
        except DataError as error:
            raise conflict(places.from_line(line), error) from None
        schema, ruled_out = self.inference.common, self.inference.ruled_out
        # The first negative number must be seen, in case another line has one that needs UInt64.
        unsigned = {
            path
            for path, dtype in leaf_types(schema).items()
            if dtype == pl.Int64
            and (path, pl.UInt64()) not in ruled_out
            and path[0] not in self._parser.stated
        }
        if (schema, unsigned) != (self._decoder.schema, self._decoder.unsigned):
            self._decoder = Decoder(schema, unsigned)


def infer(parser: JsonParser, splits: list[Split], task: Task) -> Inference:
    learner = _Learner(parser)
    for lines, places in parser.blocks(splits, table_block_bytes(task), task):
        for some in lines.batches():
            learner.study(some, places)
    del task.metrics["input_bytes"]  # They count when they are read for their rows.
    return learner.inference


def leaf_types(schema: Mapping[str, pl.DataType]) -> dict[Path, pl.DataType]:
    return {path: t for path, t in nested_types(pl.Struct(schema)) if not t.is_nested()}


def conflict(place: str, error: DataError) -> DataError:
    return DataError(f"{place}: {error} Or read it as text, by naming it in schema= as pl.String.")


def too_many_fields(place: str) -> DataError:
    return DataError(
        f"{place} takes the rows past the limit of {MAX_FIELDS:,} different fields. If an object's "
        "keys are data, read it as text, by naming it in schema= as pl.String."
    )
