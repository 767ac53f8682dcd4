"""A manifest's long lists, kept in pages so that a commit writes little however long they are.

A list's newest few items stand in the manifest. They then move to a page, and eight pages of about
one length become one, so an item is written a few times at most and a list has few pages.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import chain
from typing import TypeVar

from cmr.services.interfaces import Span, Store
from gridbatch_ops.storage.manifest import (
    DataFile,
    FilePage,
    Manifest,
    ManifestPage,
    TablePaths,
    TextPage,
)

Item = TypeVar("Item")
P = TypeVar("P", bound=FilePage | TextPage)

FAN_OUT = 8
_LONGEST_PAGE = 4096


class Pages:
    def __init__(self, store: Store, paths: TablePaths) -> None:
        self._store, self._paths = store, paths

    def files(self, manifest: Manifest) -> list[DataFile]:
        return [*self.files_in(manifest.file_pages), *manifest.files]

    def tokens(self, manifest: Manifest) -> list[str]:
        return [*self.texts_in(manifest.token_pages), *manifest.tokens]

    def writers(self, manifest: Manifest) -> list[str]:
        return [*self.texts_in(manifest.writer_pages), *manifest.writers]

    def has_token(self, manifest: Manifest, token: str | None) -> bool:
        return token is not None and self._has(manifest.token_pages, manifest.tokens, token)

    def has_writer(self, manifest: Manifest, writer: str) -> bool:
        return self._has(manifest.writer_pages, manifest.writers, writer)

    def files_in(self, pages: Iterable[FilePage]) -> Iterator[DataFile]:
        return chain.from_iterable(page.files for page in self._read(pages))

    def texts_in(self, pages: Iterable[TextPage]) -> Iterator[str]:
        return chain.from_iterable(page.texts for page in self._read(pages))

    def _read(self, pages: Iterable[FilePage | TextPage]) -> Iterator[ManifestPage]:
        spans = (Span(self._paths.manifest(page.name)) for page in pages)
        return map(ManifestPage.load, self._store.get_all(spans))

    def _has(self, pages: list[TextPage], newest: list[str], text: str) -> bool:
        urls = (self._paths.manifest(p.name) for p in pages if p.least <= text <= p.most)
        return text in newest or any(text in _texts(self._store, url) for url in urls)


@lru_cache(maxsize=128)
def _texts(store: Store, url: str) -> frozenset[str]:
    return frozenset(ManifestPage.load(store.get(Span(url))).texts)


class PageWriter(Pages):
    """For one try at a commit. Its pages are stored with the manifest."""

    def __init__(self, store: Store, paths: TablePaths, stem: str) -> None:
        super().__init__(store, paths)
        self._stem, self.unstored = stem, dict[str, ManifestPage]()

    def replacing(self, old: Manifest, new: Mapping[str, Sequence[DataFile]]) -> Manifest:
        """With other files in the places of some. Only the pages that list those are rewritten."""

        def replaced(files: list[DataFile]) -> list[DataFile]:
            return [each for file in files for each in new.get(file.name, [file])]

        pages: list[FilePage] = []
        for page, content in zip(old.file_pages, self._read(old.file_pages), strict=True):
            if not any(file.name in new for file in content.files):
                pages.append(page)
            elif files := replaced(content.files):
                pages.append(self._of_files(files))
        return old.changed(file_pages=pages, files=replaced(old.files))

    def paged(self, manifest: Manifest) -> Manifest:
        """With few items left in the manifest itself."""
        m, texts = manifest, (self.texts_in, self._of_texts)
        file_pages, files = _paged(m.file_pages, m.files, self.files_in, self._of_files)
        token_pages, tokens = _paged(m.token_pages, m.tokens, *texts)
        writer_pages, writers = _paged(m.writer_pages, m.writers, *texts)
        return m.changed(
            file_pages=file_pages,
            token_pages=token_pages,
            writer_pages=writer_pages,
            files=files,
            tokens=tokens,
            writers=writers,
        )

    def _read(self, pages: Iterable[FilePage | TextPage]) -> Iterator[ManifestPage]:
        pages = list(pages)
        stored = super()._read(page for page in pages if page.name not in self.unstored)
        return (self.unstored.get(page.name) or next(stored) for page in pages)

    def _of_files(self, files: list[DataFile]) -> FilePage:
        rows, size = sum(file.rows for file in files), sum(file.size for file in files)
        return FilePage(self._named(ManifestPage().changed(files=files)), len(files), rows, size)

    def _of_texts(self, texts: list[str]) -> TextPage:
        return TextPage(self._named(ManifestPage(texts=texts)), len(texts), min(texts), max(texts))

    def _named(self, page: ManifestPage) -> str:
        self.unstored[name := f"{self._stem}.page-{len(self.unstored)}.json"] = page
        return name


def _paged(
    pages: list[P],
    newest: list[Item],
    read: Callable[[list[P]], Iterator[Item]],
    write: Callable[[list[Item]], P],
) -> tuple[list[P], list[Item]]:
    if len(newest) <= FAN_OUT:
        return pages, newest
    kept, length = len(pages), len(newest) - 1
    while kept >= FAN_OUT - 1:
        lengths = [page.length for page in pages[kept - FAN_OUT + 1 : kept]]
        if _tier(max(lengths)) > _tier(length) or length + sum(lengths) > _LONGEST_PAGE:
            break
        kept, length = kept - len(lengths), length + sum(lengths)
    items = [*read(pages[kept:]), *newest[:-1]]
    starts = range(0, len(items), _LONGEST_PAGE)
    return [*pages[:kept], *(write(items[at : at + _LONGEST_PAGE]) for at in starts)], newest[-1:]


def _tier(length: int) -> int:
    return int(math.log(length + 0.5, FAN_OUT))
