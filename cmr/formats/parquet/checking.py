"""Decoding all of a Parquet file, only to learn whether that can be done.

The steps are of a fixed size, so that the verdict is the same under any memory budget.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress

import polars as pl

from cmr.formats.parquet.footer import RowGroup, UnsupportedError, parsing
from cmr.formats.parquet.reading import SMALL_FILE_BYTES, GetAll, Opened, excerpt_of, open_files
from cmr.formats.splits import InputFile, Split

UNIT_BYTES = 64 << 20
_DECODED_AT_ONCE_BYTES = 16 << 20


def units_in(file: InputFile) -> int:
    """Its row groups are not known before its footer is, so a split is a share of them."""
    return -(-file.size // UNIT_BYTES)


def check(split: Split, get_all: GetAll) -> None:
    """Raises `DamagedError`."""
    file, start, stop = split
    (opened,) = open_files([file], get_all, SMALL_FILE_BYTES)
    footer, units = opened.footer, units_in(file)
    with parsing(file.name):
        groups, columns = footer.groups, footer.types.columns
        first, end = (len(groups) * unit // units for unit in (start, stop or units))
        for group in groups[first:end]:
            unsupported = group.unsupported
            names = [name for name in columns if name not in unsupported]
            for some, size_bytes in _few_at_a_time(names, group):
                # What is not supported is no damage, and matters only if the job reads it.
                with suppress(UnsupportedError), parsing(file.name):
                    _decode(file, opened, group, some, size_bytes, get_all)


def _few_at_a_time(names: list[str], group: RowGroup) -> Iterator[tuple[list[str], int]]:
    """Some of the columns, and their bytes once decoded."""
    sizes: Counter[str] = Counter()
    for column in group.columns:
        sizes[column.name] += column.decoded_bytes
    some, held_bytes = list[str](), 0
    for name in names:
        if some and held_bytes + sizes[name] > _DECODED_AT_ONCE_BYTES:
            yield some, held_bytes
            some, held_bytes = [], 0
        some.append(name)
        held_bytes += sizes[name]
    if some:
        yield some, held_bytes


def _decode(
    file: InputFile,
    opened: Opened,
    group: RowGroup,
    names: list[str],
    size_bytes: int,
    get_all: GetAll,
) -> None:
    if not (rows := group.rows):
        return
    data = excerpt_of(file, opened, [group], names, get_all)
    scan = pl.scan_parquet(data).select(pl.selectors.by_name(names))
    step = max(rows * _DECODED_AT_ONCE_BYTES // max(size_bytes, 1), 1)
    for start in range(0, max(rows, 1), step):
        frame = (scan if step >= rows else scan.slice(start, step)).collect()
        if frame.height != min(step, rows - start):
            raise ValueError("its pages do not hold the rows that its footer counts")
