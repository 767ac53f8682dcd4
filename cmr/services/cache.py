"""A bounded disk cache before S3, shared by a worker's processes, for files that never change."""

import hashlib
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from cmr.errors import Error
from cmr.services.embedded.folder import FolderStore
from cmr.services.interfaces import Span, Store, is_remote


class CachingReader:
    def __init__(self, store: Store, folder: Path, limit_bytes: int) -> None:
        self._store, self._folder, self._limit_bytes = store, folder, limit_bytes
        self._disk = FolderStore()
        self._bytes_since_trim = 0

    def get_all(self, spans: Iterable[Span], metrics: Counter[str]) -> Iterator[bytes]:
        """As `Store.get_all`. The bytes are counted as `cache_hit_bytes` or `cache_miss_bytes`."""
        wanted = [(span, is_remote(span.url) and self._path(span).exists()) for span in spans]
        fetched = self._store.get_all(span for span, held in wanted if not held)
        for span, held in wanted:
            data = self._read(span) if held else None
            if data is not None:
                metrics["cache_hit_bytes"] += len(data)
            else:
                data = self._store.get(span) if held else next(fetched)
                if is_remote(span.url):
                    metrics["cache_miss_bytes"] += len(data)
                    self._keep(span, data)
            yield data

    def _path(self, span: Span) -> Path:
        return self._folder / hashlib.sha256(repr(tuple(span)).encode()).hexdigest()

    def _read(self, span: Span) -> bytes | None:
        with suppress(OSError):  # Another process has just evicted it.
            os.utime(self._path(span))
            return self._path(span).read_bytes()
        return None

    def _keep(self, span: Span, data: bytes) -> None:
        with suppress(Error, OSError):  # A full disk costs only the cache.
            self._disk.put(str(self._path(span)), data)
            self._bytes_since_trim += len(data)
            if self._bytes_since_trim > self._limit_bytes // 100:
                self._trim()

    def _trim(self) -> None:
        self._bytes_since_trim = kept_bytes = 0
        for entry in sorted(self._disk.walk(str(self._folder)), key=lambda e: -e.modified):
            kept_bytes += entry.size
            if kept_bytes > self._limit_bytes:
                self._disk.delete([entry.url])
