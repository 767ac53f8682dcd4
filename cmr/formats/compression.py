"""Compressed files, known by their suffix."""

import bz2
import gzip
import lzma
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

from cmr.errors import DataError, UsageError
from cmr.formats.damage import DamagedError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

TYPICAL_RATIO = 5
_STEP_BYTES = 256 << 10
_LARGEST_XZ_WINDOW_BYTES = 256 << 20


class _Gunzip:
    """zlib's decompressor, with the interface that the other three share."""

    def __init__(self) -> None:
        self._zlib = zlib.decompressobj(wbits=31)
        self.needs_input, self.eof, self.unused_data = True, False, b""

    def decompress(self, data: bytes, max_length: int) -> bytes:
        plain = self._zlib.decompress(self._zlib.unconsumed_tail + data, max_length)
        self.needs_input = len(plain) < max_length
        self.eof, self.unused_data = self._zlib.eof, self._zlib.unused_data
        return plain


class Codec(NamedTuple):
    name: str
    suffixes: tuple[str, ...]
    compress: Callable[[bytes], bytes]
    decompressor: Callable[[], Any]


_CODECS = (
    Codec("gzip", (".gz", ".gzip"), partial(gzip.compress, compresslevel=4, mtime=0), _Gunzip),
    Codec("bzip2", (".bz2",), bz2.compress, bz2.BZ2Decompressor),
    Codec(
        "xz",
        (".xz",),
        partial(lzma.compress, preset=2),
        partial(lzma.LZMADecompressor, memlimit=_LARGEST_XZ_WINDOW_BYTES),
    ),
    Codec("zstd", (".zst", ".zstd"), zstd.compress, zstd.ZstdDecompressor),
)
_BY_SUFFIX = {suffix: codec for codec in _CODECS for suffix in codec.suffixes}


def codec_of(path: str) -> Codec | None:
    return _BY_SUFFIX.get(path[path.rfind(".") :].lower())


def suffix_of(compression: str | None) -> str:
    if compression is None:
        return ""
    for codec in _CODECS:
        if compression == codec.name or f".{compression}" in codec.suffixes:
            return codec.suffixes[0]
    names = ", ".join(repr(codec.name) for codec in _CODECS)
    raise UsageError(f"compression is one of {names} or None, not {compression!r}.")


def compressed(data: bytes, suffix: str) -> bytes:
    codec = codec_of(suffix)
    return codec.compress(data) if codec else data


def decompressed(pieces: Iterable[bytes], codec: Codec, path: str) -> Iterator[bytes]:
    """Every member, a bounded step at a time.

    `bz2.open` and `lzma.open` would take a damaged later member for padding, and drop it.
    """
    member: Any = None
    padding = b""  # Zeros may follow a member. A file of nothing else has lost its data.
    steps = (p[at : at + _STEP_BYTES] for p in pieces for at in range(0, len(p), _STEP_BYTES))
    for data in steps:
        while data or (member and not member.needs_input):
            if member is None:
                if not (data := data.lstrip(padding)):
                    break
                member, padding = codec.decompressor(), b"\0"
            try:
                plain, data = member.decompress(data, _STEP_BYTES), b""
            except (OSError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
                if "memory" in str(error).lower():  # A sound file may have too large a window.
                    raise DataError(f"{path} takes too much to decompress: {error}.") from None
                raise DamagedError(f"{path} is damaged, or is not {codec.name}: {error}.") from None
            if member.eof:
                data, member = member.unused_data, None
            yield plain
    if member:
        raise DamagedError(f"{path} is cut short: it ends in the middle of its {codec.name} data.")
