"""Which compression a file has: what its first bytes show, or else its user or its suffix says."""

import re
from collections.abc import Callable, Iterable
from itertools import chain
from typing import IO

from cmr.errors import DataError, UsageError
from cmr.formats.damage import DamagedError
from cmr.formats.decompressors import (
    CODECS,
    ERRORS,
    ZIP,
    Codec,
    DecompressionError,
    Pieces,
    unzipped,
)

TYPICAL_RATIO = 5
HEAD_BYTES = 512
"""Enough to tell a file's kind."""
_MOST_LAYERS = 4
_BY_SUFFIX = {suffix: codec for codec in CODECS for suffix in codec.suffixes}
_BY_NAME = {codec.name: codec for codec in CODECS}
_NO_TEXT = {
    "a tar archive": rb".{257}ustar(\x0000|  \x00)",
    "a 7z archive": rb"7z\xbc\xaf\x27\x1c",
    "a RAR archive": rb"Rar!\x1a\x07",
    "compressed by lzop": rb"\x89LZO\x00",
    "compressed by Unix compress": rb"\x1f\x9d",
    "compressed by snappy-java": rb"\x82SNAPPY\x00",
    "compressed by lz4-java": rb"LZ4Block[\x10-\x2f]...\x00",
    "Parquet": rb"PAR1\x15",
    "Avro": rb"Obj\x01",
    "ORC": rb"ORC.{0,8}[\x00-\x08]",
    "a Hadoop SequenceFile": rb"SEQ[\x04-\x06]",
}
_HADOOP_LENGTHS = re.compile(rb"(?!\0{4})\0...\0[\0-\x04]..[^\0]", re.DOTALL)


def check_compression(name: str | None) -> None:
    """Check the `compression` option of a reader."""
    if name is not None and name not in _BY_NAME:
        raise UsageError(f"compression is one of {_listed(_BY_NAME)} or None, not {name!r}.")


def codec_of(path: str, stated: str | None = None) -> Codec | None:
    """The codec that the option or the suffix names, before the file has been read."""
    return _BY_NAME[stated] if stated else _BY_SUFFIX.get(path[path.rfind(".") :].lower())


def codec_in(head: bytes) -> Codec | None:
    return next((c for c in CODECS if c.magic and re.match(c.magic, head, re.DOTALL)), None)


def suffix_of(compression: str | None) -> str:
    """The file suffix for the `compression` option of a writer."""
    if compression is None:
        return ""
    written = {codec.name: codec.suffixes for codec in CODECS if codec.compress}
    for name, suffixes in written.items():
        if compression == name or f".{compression}" in suffixes:
            return suffixes[0]
    raise UsageError(f"compression is one of {_listed(written)} or None, not {compression!r}.")


def compressed(data: bytes, suffix: str) -> bytes:
    codec = codec_of(suffix)
    return codec.compress(data) if codec and codec.compress else data


def uncompressed(data: bytes, suffix: str) -> bytes:
    """The reverse, for what we have just written."""
    codec = codec_of(suffix)
    return b"".join(codec.decompress(iter([data]))) if codec else data


def decompressed(
    pieces: Pieces, path: str, stated: str | None, open_file: Callable[[], IO[bytes]]
) -> tuple[bool, Pieces]:
    """Whether the file is compressed, and its plain bytes. Firehose may put gzip inside gzip."""
    expected = codec_of(path, stated)
    for layer in range(_MOST_LAYERS):
        head, pieces = peeked(pieces, HEAD_BYTES)
        codec = codec_in(head)
        if codec is None or (codec is ZIP and layer):
            _refuse_other_formats(head, path)
            codec = None if layer or not head else expected
        if codec is None:
            if _HADOOP_LENGTHS.match(head):
                raise DataError(
                    f"{path} is not text, and begins as Hadoop's compressed blocks do. "
                    "Pass compression='snappy' or compression='lz4'."
                )
            return bool(layer), pieces
        plain = unzipped(open_file(), path) if codec is ZIP else codec.decompress(pieces)
        pieces = _naming_faults(plain, codec, path)
    raise DataError(f"{path} is compressed more than {_MOST_LAYERS - 1} times over.")


def peeked(pieces: Pieces, least_bytes: int) -> tuple[bytes, Pieces]:
    """The first bytes, and all the pieces still."""
    seen: list[bytes] = []
    while sum(map(len, seen)) < least_bytes and (piece := next(pieces, None)) is not None:
        seen += [piece] * bool(piece)
    head = b"".join(piece[:least_bytes] for piece in seen)[:least_bytes]
    return head, chain(iter(seen), pieces)


def _refuse_other_formats(head: bytes, path: str) -> None:
    for kind, magic in (_NO_TEXT | {"a zip archive inside another": ZIP.magic or b""}).items():
        if re.match(magic, head, re.DOTALL):
            reader = "gb.read_parquet" if kind == "Parquet" else "cmr.read_files"
            raise DataError(f"{path} is {kind}, and not text. Read it with {reader}.")


def _naming_faults(plain: Pieces, codec: Codec, path: str) -> Pieces:
    try:
        yield from plain
    except EOFError:
        how = f"is cut short: it ends in the middle of its {codec.name} data"
        raise DamagedError(f"{path} {how}.") from None
    except (*ERRORS, DecompressionError) as error:
        if isinstance(error, OSError) and error.errno:  # The fault is this machine's.
            raise
        if "memory" in str(error).lower():  # A sound file may have too large a window.
            raise DataError(f"{path} takes too much to decompress: {error}.") from None
        raise DamagedError(f"{path} is damaged, or is not {codec.name}: {error}.") from None


def _listed(names: Iterable[str]) -> str:
    return ", ".join(map(repr, names))
