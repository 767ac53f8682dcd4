"""One store over local paths and S3, since a job may read from one and write to the other."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain, groupby
from urllib.parse import unquote

from cmr.errors import UsageError
from cmr.services.embedded.folder import FolderStore
from cmr.services.embedded.stand_ins import FolderAsS3
from cmr.services.interfaces import Entry, Span, Store, is_remote


def absolute(location: str | os.PathLike[str]) -> str:
    """A user's path as the store names it."""
    path = re.sub("^s3[an]://", "s3://", os.fspath(location))  # As Hadoop and Spark write it.
    if local := re.fullmatch("file:(?://(?:localhost)?)?(/(?!/).*)", path, re.DOTALL):
        path = unquote(local[1])
    if is_remote(path):
        return path.rstrip("/")
    if "://" in path or not path:
        raise UsageError(f"{path!r} is neither a local path nor s3://bucket/key.")
    return os.path.abspath(os.path.expanduser(path))


class RoutingStore(Store):
    def __init__(self, workspace: str = "") -> None:
        """Local files are metered only for an embedded workspace, where they stand for S3's."""
        self._folder = FolderAsS3() if workspace and not is_remote(workspace) else FolderStore()

    @cached_property
    def _s3(self) -> Store:
        from cmr.services.aws.s3 import S3Store  # Slow to import, and often not needed.

        return S3Store()

    def _of(self, url: str) -> Store:
        return self._s3 if is_remote(url) else self._folder

    def put(self, url: str, data: bytes) -> None:
        self._of(url).put(url, data)

    def get(self, span: Span) -> bytes:
        return self._of(span.url).get(span)

    def stat(self, url: str) -> Entry | None:
        return self._of(url).stat(url)

    def walk(self, folder: str) -> Iterator[Entry]:
        return self._of(folder).walk(folder)

    def copy(self, source: str, target: str) -> None:
        if is_remote(source) == is_remote(target):
            self._of(source).copy(source, target)
        else:
            self._s3.copy(source, target)  # It streams to and from local files.

    def delete(self, urls: Sequence[str]) -> None:
        for store, run in groupby(urls, self._of):
            store.delete(list(run))

    def delete_version(self, entry: Entry) -> None:
        self._of(entry.url).delete_version(entry)

    def sync(self, urls: Sequence[str]) -> None:
        self._folder.sync([url for url in urls if not is_remote(url)])

    def start_sync(self, urls: Sequence[str]) -> None:
        self._folder.start_sync([url for url in urls if not is_remote(url)])

    def delete_folder(self, folder: str) -> None:
        self._of(folder).delete_folder(folder)

    def peek_all(self, folders: Iterable[str], most_files: int) -> Iterator[Entry]:
        runs = groupby(folders, self._of)
        return chain.from_iterable(store.peek_all(run, most_files) for store, run in runs)

    def get_all(self, spans: Iterable[Span]) -> Iterator[bytes]:
        runs = groupby(spans, lambda span: self._of(span.url))
        return chain.from_iterable(store.get_all(run) for store, run in runs)

    def put_all(self, files: Iterable[tuple[str, bytes]]) -> None:
        for store, run in groupby(files, lambda file: self._of(file[0])):
            store.put_all(run)
