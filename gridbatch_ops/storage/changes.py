"""The ways in which a table changes. Each is applied afresh to whichever version is the latest."""

from dataclasses import dataclass

import polars as pl

from cmr.errors import UsageError
from cmr.frames.batches import encode
from cmr.shuffle.index import Index
from gridbatch_ops.storage.manifest import DataFile, Manifest


@dataclass(frozen=True)
class Save:
    name: str
    index: Index | None
    overwrite: bool
    read: Manifest | None = None
    """The version of this same table that the rows came from, if they did."""

    def check(self, old: Manifest | None) -> None:
        if old and not old.dropped and not self.overwrite:
            raise UsageError(f"The table {self.name} exists. Pass overwrite=True to replace it.")
        if self.read and not (old and _only_appended_to(self.read, old)):
            how = f"replaced, compacted or dropped since version {self.read.version} was read"
            raise conflict(self.name, how)

    def apply(self, schema: pl.Schema, files: list[DataFile], old: Manifest | None) -> Manifest:
        self.check(old)
        shape = {"arrow_schema": encode(schema.to_frame()), "index": self.index}
        if not (self.read and old):
            return Manifest(files=files).changed(**shape)
        # As if the appends had come just after this save.
        appended = old.files[len(self.read.files) :]
        if appended and (schema, self.index) != (old.polars_schema, old.index):
            raise conflict(self.name, "appended to meanwhile, and this changes its schema or index")
        return old.changed(files=[*files, *appended], **shape)


def conflict(name: str, how: str) -> UsageError:
    return UsageError(
        f"Conflict: the table {name} has been {how}. Nothing was saved. "
        f"Call gb.table({name!r}) again, and repeat the steps."
    )


def _only_appended_to(earlier: Manifest, later: Manifest) -> bool:
    same = all(
        getattr(earlier, field) == getattr(later, field)
        for field in ("dropped", "origin", "index", "polars_schema")
    )
    return same and later.files[: len(earlier.files)] == earlier.files


@dataclass(frozen=True)
class Append:
    name: str
    index: Index | None
    token: str | None

    def apply(
        self, schema: pl.Schema, files: list[DataFile], old: Manifest | None
    ) -> Manifest | None:
        if old and self.token in old.tokens:
            return None
        if old is None or old.index != self.index or old.polars_schema != schema:
            raise UsageError(
                f"The table {self.name} has been dropped, or replaced by one with another schema "
                "or index. Nothing was appended."
            )
        tokens = old.tokens if self.token is None else [*old.tokens, self.token]
        return old.changed(files=[*old.files, *files], tokens=tokens)


@dataclass(frozen=True)
class Compact:
    name: str
    groups: list[list[DataFile]]
    """Runs of files that are neighbours within a chunk."""

    def apply(self, merged: list[list[DataFile]], old: Manifest | None) -> Manifest | None:
        """Replaces only what it read, and only where all of that is still there."""
        present = set(old.files if old else ())
        replacements: dict[DataFile, list[DataFile]] = {}
        for group, files in zip(self.groups, merged, strict=True):
            if present.issuperset(group):
                replacements |= {file: [] for file in group} | {group[0]: files}
        if old is None or not replacements:
            return None
        return old.changed(files=[new for f in old.files for new in replacements.get(f, [f])])


def drop(old: Manifest | None) -> Manifest | None:
    return old and Manifest(dropped=True)
