"""The store on a local file system."""

import errno
import os
import re
import shutil
import stat
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path, PurePath

from cmr.errors import AccessError, ChangedError, MissingError, ServiceError
from cmr.services.interfaces import Entry, Span, Store

_DRAFT = re.compile(r"\.draft-[0-9a-f]{16}")
# Linux caches a larger write in huge pages, which a virtual machine must first get from its host.
_WRITE_BYTES = 256 << 10
_SYNCS_AT_ONCE = 16


class FolderStore(Store):
    def put(self, url: str, data: bytes) -> None:
        with local_errors(url):
            replace_file(url, partial(_write, memoryview(data)))

    def get(self, span: Span) -> bytes:
        if os.path.isdir(span.url):
            raise MissingError(f"{span.url} is a folder, not a file.")
        with local_errors(span.url), open(span.url, "rb") as file:
            size = os.fstat(file.fileno()).st_size
            stop = size if span.stop is None else min(span.stop, size)
            file.seek(span.start)
            data = file.read(max(stop - span.start, 0))
            # Check last, to catch a writer that began while we read.
            if span.version not in (None, _entry(span.url, os.fstat(file.fileno())).version):
                raise ChangedError(f"{span.url} changed after the job listed it. Run it again.")
            return data

    def stat(self, url: str) -> Entry | None:
        with suppress(MissingError), local_errors(url):
            status = os.stat(url)
            return _entry(url, status) if stat.S_ISREG(status.st_mode) else None
        return None

    def walk(self, folder: str) -> Iterator[Entry]:
        return self._walk(folder.rstrip("/") or "/", frozenset())

    def _walk(self, folder: str, ancestors: frozenset[str]) -> Iterator[Entry]:
        real = os.path.realpath(folder)
        if real in ancestors:  # A link to a folder above it would never end.
            return
        files, folders = self._children(folder)
        yield from files
        for path in folders:
            yield from self._walk(path, ancestors | {real})

    def _children(self, folder: str) -> tuple[list[Entry], list[str]]:
        """A folder's files and subfolders. If it is swapped meanwhile, it is listed again."""
        with suppress(MissingError), local_errors(folder):
            while True:
                inode, children = os.stat(folder).st_ino, list(os.scandir(folder))
                paths = (c.path for c in children if not (c.is_dir() or is_draft(c.name)))
                files = [entry for entry in map(self.stat, paths) if entry]
                if os.stat(folder).st_ino == inode:
                    return files, sorted(child.path for child in children if child.is_dir())
        return [], []

    def copy(self, source: str, target: str) -> None:
        def link_or_copy(draft: str) -> None:
            try:
                os.link(source, draft)
            except OSError:  # Another file system, or one without hard links.
                shutil.copyfile(source, draft)

        with local_errors(source), open(source, "rb"), local_errors(target):
            replace_file(target, link_or_copy)

    def sync(self, urls: Sequence[str]) -> None:
        from concurrent.futures import ThreadPoolExecutor  # Late, for a script named queue.py.

        folders = {str(parent) for url in urls for parent in PurePath(url).parents}
        with ThreadPoolExecutor(_SYNCS_AT_ONCE) as pool:  # Together they share the disk's flushes.
            for folder in folders:  # Not every one can be opened, so their errors are let go.
                pool.submit(_sync, folder)
            list(pool.map(_sync, urls))

    def start_sync(self, urls: Sequence[str]) -> None:
        # On this advice Linux begins to write out the dirty pages, and keeps them cached.
        for url in urls if sys.platform == "linux" else ():
            with suppress(OSError), open(url, "rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def delete(self, urls: Sequence[str]) -> None:
        for url in urls:
            with suppress(MissingError), local_errors(url):
                os.unlink(url)

    def delete_version(self, entry: Entry) -> None:
        found = self.stat(entry.url)
        if found and found.version == entry.version:
            self.delete([entry.url])

    def delete_folder(self, folder: str) -> None:
        # Others may be deleting or writing here too. What is left falls to gc.
        shutil.rmtree(folder, ignore_errors=True)


def _write(data: memoryview, path: str) -> None:
    with open(path, "wb") as file:
        file.writelines(data[at : at + _WRITE_BYTES] for at in range(0, len(data), _WRITE_BYTES))


def _sync(path: str) -> None:
    with local_errors(path):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _entry(url: str, status: os.stat_result) -> Entry:
    version = f"{status.st_ino}-{status.st_size}-{status.st_mtime_ns}"
    return Entry(url, status.st_size, version, status.st_mtime)


def new_draft(folder: str) -> str:
    """A name under which a file is in no listing."""
    return f"{folder}/.draft-{os.urandom(8).hex()}"


def is_draft(name: str) -> bool:
    return bool(_DRAFT.fullmatch(name))


def remove_drafts(folder: str) -> None:
    """Remove the temporary files that killed processes left."""
    for path in Path(folder).glob(".draft-*"):
        if _DRAFT.fullmatch(path.name):
            path.unlink(missing_ok=True)


def replace_file(path: str, write: Callable[[str], object]) -> None:
    folder = os.path.dirname(path)
    os.makedirs(folder, exist_ok=True)
    draft = new_draft(folder)
    try:
        write(draft)
        os.replace(draft, path)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(draft)


@contextmanager
def local_errors(url: str) -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, NotADirectoryError):
        raise MissingError(f"{url} does not exist.") from None
    except PermissionError as error:
        advice = "Change its permissions, or use another path."
        raise AccessError(f"{_path_of(error, url)}: permission denied. {advice}") from None
    except OSError as error:
        raise ServiceError(f"{_path_of(error, url)}: {error.strerror}.") from None


def _path_of(error: OSError, url: str) -> str:
    """A copy that fills the disk names its source, which is not where room is wanted."""
    full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    return _DRAFT.sub("", url if full else str(error.filename or url))
