"""One Parquet file from several of one schema. Pages are copied, and only the footer is new."""

from collections.abc import Callable, Iterable, Iterator, Mapping

from cmr.formats.parquet import thrift

_MAGIC = b"PAR1"
_ROWS, _ROW_GROUPS = 3, 4
_TOTAL_BYTES = 2

Edits = Mapping[int, Callable[[bytes], bytes] | None]
"""By field number. `None` drops the field."""


def concatenated(files: Iterable[bytes]) -> Iterator[bytes]:
    """There must be at least one."""
    yield _MAGIC
    footer, groups, rows, shift = b"", list[bytes](), 0, 0
    for data in files:
        start = _footer_start(data)
        footer = data[start:-8]
        fields = {number: value for number, _, value in thrift.raw_fields(footer)}
        groups += [_shifted(group, shift) for group in thrift.raw_items(fields[_ROW_GROUPS])]
        rows += _integer(fields[_ROWS])
        shift += start - len(_MAGIC)
        yield data[len(_MAGIC) : start]
    whole = thrift.sequence(thrift.STRUCT, groups)
    footer = _edited(footer, {_ROWS: lambda _: thrift.integer(rows), _ROW_GROUPS: lambda _: whole})
    yield footer + len(footer).to_bytes(4, "little") + _MAGIC


def plain_bytes(data: bytes) -> int:
    """The size of a file's pages before compression."""
    footer, _ = thrift.read_struct(data, _footer_start(data))
    return sum(group[_TOTAL_BYTES] for group in footer[_ROW_GROUPS])


def _shifted(group: bytes, shift: int) -> bytes:
    def moved(offset: bytes) -> bytes:
        return thrift.integer(_integer(offset) and _integer(offset) + shift)

    def columns(chunks: bytes) -> bytes:
        pages: Edits = dict.fromkeys((9, 10, 11, 14), moved)
        # The page indexes are dropped, since they hold offsets of their own.
        edits: Edits = {2: moved, 3: lambda m: _edited(m, pages), **dict.fromkeys((4, 5, 6, 7))}
        return thrift.sequence(thrift.STRUCT, [_edited(c, edits) for c in thrift.raw_items(chunks)])

    return _edited(group, {1: columns, 5: moved, 7: None})  # The columns, offset and ordinal.


def _edited(struct: bytes, edits: Edits) -> bytes:
    each = ((n, kind, value, edits.get(n, bytes)) for n, kind, value in thrift.raw_fields(struct))
    return thrift.struct((n, kind, edit(value)) for n, kind, value, edit in each if edit)


def _integer(value: bytes) -> int:
    return int(thrift.read_value(value, 0, thrift.I64)[0])


def _footer_start(data: bytes) -> int:
    return len(data) - 8 - int.from_bytes(data[-8:-4], "little")
