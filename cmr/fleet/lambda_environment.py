"""The archive of a job's environment: stored by the submitter, and unpacked by each cold start."""

import fcntl
import io
import sys
import tarfile
import tempfile
import time
import venv
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from cmr.errors import MissingError
from cmr.fleet.records import fleet_folder
from cmr.host import host_cores
from cmr.services.interfaces import Span, Store
from cmr.shipping.capture import python_version

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_RANGE_BYTES = 8 << 20
_BUFFER_BYTES = 64 << 10
_LEVEL = 3  # 6 takes twice as long, to save a sixteenth.


class OutOfTimeError(Exception):
    """Unpacking did not end by its deadline."""


def archive_url(workspace: str, fleet: str) -> str:
    return f"{fleet_folder(workspace, fleet)}/environment.tar.zst"


def home_of(fleet: str) -> Path:
    return Path(tempfile.gettempdir(), f"cmr-{fleet}")


def packages_in(home: Path) -> Path:
    return home / f"lib/python{python_version()}/site-packages"


def pack(folder: Path, target: Path) -> None:
    parameter = zstd.CompressionParameter
    options: dict[int, int] = {parameter.compression_level: _LEVEL, parameter.checksum_flag: 1}
    options[parameter.nb_workers] = min(host_cores(), parameter.nb_workers.bounds()[1])
    with (
        zstd.ZstdFile(target, "w", options=options) as compressed,
        tarfile.open(fileobj=compressed, mode="w|", format=tarfile.GNU_FORMAT) as archive,
    ):
        for path in sorted(filter(Path.is_file, folder.rglob("*"))):
            entry, status = tarfile.TarInfo(str(path.relative_to(folder))), path.stat()
            entry.size, entry.mode = status.st_size, 0o755 if status.st_mode & 0o100 else 0o644
            with path.open("rb") as file:
                archive.addfile(entry, file)


def unpack(store: Store, url: str, home: Path, deadline: float) -> None:
    """Make `home` a virtual environment with the archive's packages, unless it is one already.

    That hides the runtime's own boto3 from tasks. `deadline` is by `time.monotonic`.
    """
    with open(home.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # An emulator's invocations share one /tmp.
        if (home / "unpacked").exists():
            return
        # /tmp outlives an invocation that timed out or crashed while it was unpacking.
        venv.create(home, clear=True, symlinks=True)
        _extract(_Stream(_ranges(store, url), deadline), packages_in(home))
        for program in packages_in(home).glob("bin/*"):
            if not (home / "bin" / program.name).exists():
                (home / "bin" / program.name).symlink_to(program)
        (home / "unpacked").touch()


def _ranges(store: Store, url: str) -> Iterator[bytes]:
    """The store fetches several at once, while those before them are being written."""
    if not (entry := store.stat(url)):
        raise MissingError(f"{url} is missing.")
    starts = range(0, entry.size, _RANGE_BYTES)
    return store.get_all(
        Span(url, start, min(start + _RANGE_BYTES, entry.size), entry.version) for start in starts
    )


def _extract(stream: io.RawIOBase, folder: Path) -> None:
    with zstd.ZstdFile(io.BufferedReader(stream)) as plain:
        with tarfile.open(fileobj=plain, mode="r|", bufsize=_BUFFER_BYTES) as archive:
            archive.extractall(folder, filter="fully_trusted")  # It is code that we will run.
        plain.read()  # The checksum is at the end.


class _Stream(io.RawIOBase):
    def __init__(self, pieces: Iterable[bytes], deadline: float) -> None:
        self._pieces, self._piece, self._deadline = iter(pieces), io.BytesIO(), deadline

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if time.monotonic() > self._deadline:
            raise OutOfTimeError
        if not (count := self._piece.readinto(buffer)):
            self._piece = io.BytesIO(next(self._pieces, b""))
            count = self._piece.readinto(buffer)
        return count
