"""PyIceberg's files through our store, so that they need no credentials of their own."""

import io
from typing import Any

from pyiceberg.io import FileIO, InputFile, OutputFile
from pyiceberg.typedef import EMPTY_DICT, Properties

from cmr.lake.tables import store_url
from cmr.services.interfaces import Span, Store
from cmr.services.routing import RoutingStore


class StoreIO(FileIO):
    def __init__(self, properties: Properties = EMPTY_DICT, store: Store | None = None) -> None:
        super().__init__(properties)
        self._store = store or RoutingStore()

    def new_input(self, location: str) -> "_File":
        return _File(location, self._store)

    def new_output(self, location: str) -> "_File":
        return _File(location, self._store)

    def delete(self, location: str | InputFile | OutputFile) -> None:
        self._store.delete(
            [store_url(location if isinstance(location, str) else location.location)]
        )


class _File(InputFile, OutputFile):
    def __init__(self, location: str, store: Store) -> None:
        super().__init__(location)
        self._url, self._store = store_url(location), store

    def __len__(self) -> int:
        if entry := self._store.stat(self._url):
            return entry.size
        raise FileNotFoundError(self._url)

    def exists(self) -> bool:
        return self._store.stat(self._url) is not None

    def open(self, seekable: bool = True) -> Any:
        return io.BytesIO(self._store.get(Span(self._url)))

    def create(self, overwrite: bool = False) -> Any:
        if not overwrite and self.exists():
            raise FileExistsError(self._url)
        return _Upload(self._url, self._store)

    def to_input_file(self) -> InputFile:
        return self


class _Upload(io.BytesIO):
    def __init__(self, url: str, store: Store) -> None:
        self._url, self._store = url, store

    def close(self) -> None:
        if not self.closed:
            data = self.getvalue()
            super().close()
            self._store.put(self._url, data)
            self._store.sync([self._url])  # A catalog will point to it.

    def __del__(self) -> None:
        """One that was never closed is not whole."""
