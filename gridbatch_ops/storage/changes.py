"""The ways in which a table changes. Each is applied afresh to whichever version is the latest."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import polars as pl

from cmr.errors import LostRaceError, UsageError
from cmr.frames.batches import encode
from cmr.shuffle.index import Index
from gridbatch_ops.storage.manifest import DROPPED, DataFile, Manifest
from gridbatch_ops.storage.pages import Pages, PageWriter


class Written(NamedTuple):
    """What a job's tasks, or a script, have put in the table's folder."""

    schema: pl.Schema
    added: list[DataFile]
    replacements: Mapping[str, list[DataFile]] = {}
    """By the name of the file whose place they take."""

    @property
    def files(self) -> list[DataFile]:
        return [*self.added, *(file for some in self.replacements.values() for file in some)]


class ReadSet(NamedTuple):
    """The version that a table's new rows came from, and its first files, which they stand for."""

    manifest: Manifest
    files: list[str]
    undone_tokens: frozenset[str] = frozenset()
    """When a save restores an earlier version, the tokens that were used after that version."""


@dataclass(frozen=True)
class Save:
    name: str
    index: Index | None
    overwrite: bool
    read: ReadSet | None = None

    def check(self, old: Manifest | None, pages: Pages) -> None:
        if old and not old.dropped and not self.overwrite:
            raise UsageError(f"The table {self.name} exists. Pass overwrite=True to replace it.")
        if self.read and not (old and _only_appended_to(self.read, old, pages)):
            version = self.read.manifest.version
            raise conflict(self.name, f"changed, other than by appends, since version {version}")

    def apply(self, written: Written, old: Manifest | None, pages: PageWriter) -> Manifest:
        self.check(old, pages)
        base, appended = Manifest(), []
        if self.read and old:  # As if the appends had come just after this save.
            base, appended = old, pages.files(old)[len(self.read.files) :]
            if appended and (written.schema, self.index) != (old.polars_schema, old.index):
                how = "appended to meanwhile, and this changes its schema or index"
                raise conflict(self.name, how)
            if undone := self.read.undone_tokens:
                tokens = [token for token in pages.tokens(old) if token not in undone]
                base = old.changed(token_pages=[], tokens=tokens)
        return base.changed(
            operation="save",
            arrow_schema=encode(written.schema.to_frame()),
            index=self.index,
            file_pages=[],
            files=[*written.added, *appended],
        )


def conflict(name: str, how: str, kind: type[UsageError] = UsageError) -> UsageError:
    return kind(
        f"Conflict: the table {name} has been {how}. Nothing was saved. "
        f"Call gb.table({name!r}) again, and repeat the steps."
    )


def _only_appended_to(read: ReadSet, later: Manifest, pages: Pages) -> bool:
    same = all(
        getattr(read.manifest, field) == getattr(later, field)
        for field in ("dropped", "origin", "index", "polars_schema", "last_save", "last_merge")
    )
    return same and [file.name for file in pages.files(later)[: len(read.files)]] == read.files


@dataclass(frozen=True)
class Base:
    """What a change needs to know of the version that it was prepared for."""

    version: int
    fields: tuple[tuple[str, pl.DataType], ...]
    index: Index | None

    @classmethod
    def of(cls, manifest: Manifest) -> "Base":
        return cls(manifest.version, tuple(manifest.polars_schema.items()), manifest.index)

    def is_fit_for(self, later: Manifest) -> bool:
        """Whether rows for this version may join that one. Only appends may have added columns."""
        fields = tuple(later.polars_schema.items())
        own = fields if later.last_save > self.version else fields[: len(self.fields)]
        return (own, later.index) == (self.fields, self.index)


@dataclass(frozen=True)
class Append:
    name: str
    base: Base
    token: str | None
    add_columns: bool = False

    @property
    def index(self) -> Index | None:
        return self.base.index

    def apply(self, written: Written, old: Manifest | None, pages: PageWriter) -> Manifest | None:
        if old and pages.has_token(old, self.token):
            return None
        if old is None or not self.base.is_fit_for(old):
            raise UsageError(
                f"The table {self.name} has been dropped, or replaced by one with another schema "
                "or index. Nothing was appended."
            )
        schema = old.polars_schema
        for name, dtype in written.schema.items():
            if schema.get(name, dtype) != dtype:
                raise conflict(self.name, f"given a column {name!r} of the type {schema[name]}")
        if written.schema.keys() - schema.keys():
            old = old.changed(arrow_schema=encode(pl.Schema(schema | written.schema).to_frame()))
        return _with_rows(old, written, self.token).changed(operation="append")


@dataclass(frozen=True)
class Edit:
    """A delete, or with `on` a merge. Either is as if it came before the appends since its base."""

    name: str
    base: Base
    on: tuple[str, ...] = ()
    token: str | None = None

    @property
    def index(self) -> Index | None:
        return self.base.index

    def apply(self, written: Written, old: Manifest | None, pages: PageWriter) -> Manifest | None:
        if old and pages.has_token(old, self.token):
            return None
        if old is None or old.last_save > self.base.version or not self.base.is_fit_for(old):
            raise conflict(self.name, "dropped or replaced meanwhile")
        # Two merges could each add a row for one new key, though they share no file.
        if self.on and old.last_merge > self.base.version:
            raise conflict(self.name, "merged into meanwhile", LostRaceError)
        if not {file.name for file in pages.files(old)}.issuperset(written.replacements):
            raise conflict(
                self.name, "compacted or edited meanwhile, in the same files", LostRaceError
            )
        if not (written.added or written.replacements or self.token):
            return None
        new = _with_rows(pages.replacing(old, written.replacements), written, self.token)
        return new.changed(operation="merge" if self.on else "delete")


def _with_rows(old: Manifest, written: Written, token: str | None) -> Manifest:
    tokens = old.tokens if token is None else [*old.tokens, token]
    return old.changed(files=[*old.files, *written.added], tokens=tokens)


@dataclass(frozen=True)
class Compact:
    name: str
    groups: list[list[DataFile]]
    """Runs of files that are neighbours within a chunk."""

    def apply(self, written: Written, old: Manifest | None, pages: PageWriter) -> Manifest | None:
        """Replaces only what it read, and only where all of that is still there."""
        listed = pages.files(old) if old else []
        present = {file.name for file in listed}
        replacements: dict[str, list[DataFile]] = {}
        for group in self.groups:
            if present.issuperset(names := [file.name for file in group]):
                replacements |= {name: written.replacements.get(name, []) for name in names}
        if old is None or not replacements:
            return None
        files = [new for file in listed for new in replacements.get(file.name, [file])]
        return old.changed(operation="compact", file_pages=[], files=files)


def drop(old: Manifest | None, pages: PageWriter) -> Manifest | None:
    return old and DROPPED
