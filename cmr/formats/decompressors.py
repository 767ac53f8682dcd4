"""Each kind of compression: its suffixes and magic bytes, and a streaming decompressor."""

import bz2
import gzip
import lzma
import re
import sys
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

from cmr.errors import DataError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

Pieces = Iterator[bytes]
ERRORS = (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError, zipfile.BadZipFile)
_STEP_BYTES = 256 << 10
_LARGEST_XZ_WINDOW_BYTES = 256 << 20
_LARGEST_HADOOP_BLOCK_BYTES = 256 << 20
_NOT_DATA = re.compile(r"(.*/)?(__MACOSX/.*|\.DS_Store|)")


class DecompressionError(Exception):
    """The data is not what its codec would have made."""


class Codec(NamedTuple):
    name: str
    suffixes: tuple[str, ...]
    magic: bytes | None
    """A pattern for how its files begin."""
    decompress: Callable[[Pieces], Pieces]
    compress: Callable[[bytes], bytes] | None = None


class _Inflate:
    """zlib's decompressor, with the interface that the other three share."""

    def __init__(self, wbits: int) -> None:
        self._zlib = zlib.decompressobj(wbits)
        self.needs_input, self.eof, self.unused_data = True, False, b""

    def decompress(self, data: bytes, max_length: int) -> bytes:
        plain = self._zlib.decompress(self._zlib.unconsumed_tail + data, max_length)
        self.needs_input = len(plain) < max_length
        self.eof, self.unused_data = self._zlib.eof, self._zlib.unused_data
        return plain


def _members(decompressor: Callable[[], Any], pieces: Pieces) -> Pieces:
    """`bz2.open` and `lzma.open` would take a damaged later member for padding, and drop it."""
    member: Any = None
    padding = b""  # Zeros may follow a member. A file of nothing else has lost its data.
    steps = (p[at : at + _STEP_BYTES] for p in pieces for at in range(0, len(p), _STEP_BYTES))
    for data in steps:
        while data or (member and not member.needs_input):
            if member is None:
                if not (data := data.lstrip(padding)):
                    break
                member, padding = decompressor(), b"\0"
            plain, data = member.decompress(data, _STEP_BYTES), b""
            if member.eof:
                data, member = member.unused_data, None
            yield plain
    if member:
        raise EOFError


def _framed(name: str, pieces: Pieces) -> Pieces:
    """The library streams only from one file to another."""
    import cramjam

    with tempfile.TemporaryDirectory(prefix="cmr-") as folder:
        packed, plain = Path(folder, "packed"), Path(folder, "plain")
        with packed.open("wb") as file:
            file.writelines(pieces)
        try:
            getattr(cramjam, name).decompress_into(*map(cramjam.File, map(str, (packed, plain))))
        except cramjam.DecompressionError as error:
            if "os error" in str(error):  # The disk's fault.
                raise DataError(f"Cannot decompress into {folder}: {error}.") from None
            raise DecompressionError(error) from None
        with plain.open("rb") as file:
            yield from iter(partial(file.read, _STEP_BYTES), b"")


def _hadoop_blocks(name: str, pieces: Pieces) -> Pieces:
    """Each block is its uncompressed length, and then length-prefixed compressed chunks."""
    import cramjam

    held = bytearray()

    def has(count: int) -> bool:
        while len(held) < count and (piece := next(pieces, None)) is not None:
            held.extend(piece)
        return len(held) >= count

    def take(count: int) -> bytes:
        if count > _LARGEST_HADOOP_BLOCK_BYTES:
            raise DecompressionError("it has no block lengths")
        if not has(count):
            raise EOFError
        data, held[:count] = bytes(held[:count]), b""
        return data

    library: Any = getattr(cramjam, name)
    while has(1):
        left = int.from_bytes(take(4))
        plain = bytearray(min(left, _LARGEST_HADOOP_BLOCK_BYTES))
        while left > 0:
            chunk = take(int.from_bytes(take(4)))
            try:
                if name == "snappy":
                    size = library.decompress_raw_into(chunk, plain)
                else:
                    size = library.decompress_block_into(chunk, plain, len(plain))
            except cramjam.DecompressionError as error:
                raise DecompressionError(error) from None
            yield bytes(plain[:size])
            left -= size


def unzipped(file: IO[bytes], path: str) -> Pieces:
    """A zip's directory is at its end, so this takes a seekable file and not pieces."""
    with zipfile.ZipFile(file) as archive:
        names = [name for name in archive.namelist() if not _NOT_DATA.fullmatch(name)]
        names = [name for name in names if not Path(name).name.startswith(".")] or names
        if len(names) > 1:
            raise DataError(
                f"{path} is a zip archive of {len(names):,} files, such as {names[0]}, and only "
                "one with a single file can be read. Unpack it, or use read_files."
            )
        try:
            members = [archive.open(name) for name in names]
        except (NotImplementedError, RuntimeError) as error:
            raise DataError(f"{path} is a zip archive that cannot be read: {error}.") from None
        for member in members:
            yield from iter(partial(member.read, _STEP_BYTES), b"")


ZIP = Codec("zip", (".zip",), rb"PK(\x03\x04|\x05\x06)", iter)
CODECS = (
    Codec(
        "gzip",
        (".gz", ".gzip"),
        rb"\x1f\x8b\x08",
        partial(_members, partial(_Inflate, 31)),
        partial(gzip.compress, compresslevel=4, mtime=0),
    ),
    Codec(
        "bzip2",
        (".bz2",),
        rb"BZh[1-9](1AY&SY|\x17rE8P\x90)",
        partial(_members, bz2.BZ2Decompressor),
        bz2.compress,
    ),
    Codec(
        "xz",
        (".xz",),
        rb"\xfd7zXZ\x00",
        partial(_members, partial(lzma.LZMADecompressor, memlimit=_LARGEST_XZ_WINDOW_BYTES)),
        partial(lzma.compress, preset=2),
    ),
    Codec(
        "zstd",
        (".zst", ".zstd"),
        rb"(P\*M\x18.{8})?\x28\xb5\x2f\xfd",  # pzstd puts a frame of its own first.
        partial(_members, zstd.ZstdDecompressor),
        zstd.compress,
    ),
    # Its two bytes could begin a text, so control characters must follow.
    Codec(
        "deflate",
        (".deflate", ".zlib"),
        rb"x[\x01\x9c\xda][^\0-\x08]{0,200}[\0-\x08]",
        partial(_members, partial(_Inflate, 15)),
    ),
    # Each of these has two forms. Hadoop's has no magic, and is the one that the name stands for.
    Codec("snappy", (".sz",), rb"\xff\x06\x00\x00sNaPpY", partial(_framed, "snappy")),
    Codec("snappy", (".snappy", ".hsnappy"), None, partial(_hadoop_blocks, "snappy")),
    Codec("lz4", (), rb"\x04\x22\x4d\x18", partial(_framed, "lz4")),
    Codec("lz4", (".lz4",), None, partial(_hadoop_blocks, "lz4")),
    ZIP,
)
