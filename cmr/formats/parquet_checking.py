"""Decoding all of a Parquet file, only to learn whether that can be done.

The steps are of a fixed size, so that the verdict is the same under any memory budget.
"""

from collections import Counter
from collections.abc import Iterator

import polars as pl

from cmr.formats.parquet_footer import RowGroup, parsing
from cmr.formats.parquet_reading import SMALL_FILE_BYTES, GetAll, Opened, excerpt_of, open_files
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
        groups = [footer.group(number) for number in range(footer.group_count)]
        names = footer.schema.names()
        first, end = (len(groups) * unit // units for unit in (start, stop or units))
        shares = [[group] for group in groups[first:end]]
        if opened.whole and len(groups) > 1:  # A reader may then go by the file's own footer.
            shares.append(groups)
        for share in shares:
            for some, size_bytes in _few_at_a_time(names, share):
                _decode(file, opened, share, some, size_bytes, get_all)


def _few_at_a_time(names: list[str], groups: list[RowGroup]) -> Iterator[tuple[list[str], int]]:
    """Some of the columns, and their bytes once decoded."""
    sizes: Counter[str] = Counter()
    for column in (column for group in groups for column in group.columns):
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
    groups: list[RowGroup],
    names: list[str],
    size_bytes: int,
    get_all: GetAll,
) -> None:
    rows = sum(group.rows for group in groups)
    if not rows:
        return
    data = excerpt_of(file, opened, groups, names, get_all)
    scan = pl.scan_parquet(data).select(pl.selectors.by_name(names))
    step = max(rows * _DECODED_AT_ONCE_BYTES // max(size_bytes, 1), 1)
    for start in range(0, max(rows, 1), step):
        frame = (scan if step >= rows else scan.slice(start, step)).collect()
        if frame.height != min(step, rows - start):
            raise ValueError("its pages do not hold the rows that its footer counts")
