"""The stored format of a table. docs/tables.md describes it, and every release must read it."""

import re
from typing import Any, Literal, NamedTuple

import polars as pl
from pydantic import Field

from cmr.errors import UsageError
from cmr.frames.batches import decode
from cmr.protocol.names import JOB_ID
from cmr.services.interfaces import TABLES, LedgerKey
from cmr.services.records import VersionedModel
from cmr.shuffle.index import Index

_NAME = re.compile(r"\w[\w.-]{0,99}", re.ASCII)
FORMAT = 2
Operation = Literal["", "create", "save", "append", "merge", "delete", "compact", "drop"]
Bounds = dict[str, tuple[Any, Any]]
"""Each column's least and greatest value, or `None` for one that is unknown."""


class DataFile(NamedTuple):
    name: str
    chunk: int
    """Always 0 in a plain table, whose files are its chunks."""
    rows: int
    size: int
    bounds: Bounds | None = None


class FilePage(NamedTuple):
    name: str
    length: int
    rows: int
    size: int


class TextPage(NamedTuple):
    name: str
    length: int
    least: str
    most: str


class ManifestPage(VersionedModel):
    """A stretch of one of a manifest's lists. Any number of versions share it."""

    format: int = FORMAT
    files: list[DataFile] = Field(default_factory=list)
    texts: list[str] = Field(default_factory=list)


class Manifest(VersionedModel):
    """One version of a table. It never changes. Each list is what its pages hold, and then more."""

    format: int = FORMAT
    version: int = 0
    previous: str | None = None
    created: float = 0
    operation: Operation = ""
    dropped: bool = False
    arrow_schema: bytes = b""
    index: Index | None = None
    file_pages: list[FilePage] = Field(default_factory=list)
    files: list[DataFile] = Field(default_factory=list)
    writer_pages: list[TextPage] = Field(default_factory=list)
    writers: list[str] = Field(default_factory=list)
    """Who has committed, so that a repeated commit adds nothing. It outlives a drop."""
    token_pages: list[TextPage] = Field(default_factory=list)
    tokens: list[str] = Field(default_factory=list)
    origin: str = ""
    """Who last replaced the table by rows that did not come from it."""
    last_save: int = 0
    """The version that last replaced all of its files."""
    last_merge: int = 0

    @property
    def rows(self) -> int:
        return sum(page.rows for page in self.file_pages) + sum(file.rows for file in self.files)

    @property
    def size(self) -> int:
        return sum(page.size for page in self.file_pages) + sum(file.size for file in self.files)

    @property
    def file_count(self) -> int:
        return sum(page.length for page in self.file_pages) + len(self.files)

    @property
    def polars_schema(self) -> pl.Schema:
        return decode(self.arrow_schema).schema


DROPPED = Manifest.model_construct(operation="drop", dropped=True)


class Pointer(VersionedModel):
    """A table's row in the ledger."""

    manifest: str
    retired_below: int = 0
    """gc may have removed the files of earlier versions."""
    fence: str = ""
    """gc may have removed the files of writers whose ids sort before this."""


class TablePaths:
    """Every file's name begins with its writer's id, and a dot."""

    def __init__(self, workspace: str, name: str) -> None:
        if not isinstance(name, str) or not _NAME.fullmatch(name):
            raise UsageError(
                f"A table's name is up to 100 letters, digits, _, - and ., not {name!r}."
            )
        self.workspace, self.name = workspace, name
        self.key = LedgerKey(TABLES, name)
        # Marked, or `Scans` and `scans` would share a folder on macOS.
        self.folder = f"{workspace}/{TABLES}/" + re.sub("[A-Z]", lambda m: f"!{m[0].lower()}", name)

    def require_in(self, workspace: str) -> None:
        if workspace != self.workspace:
            raise UsageError(f"The table {self.name} is in {self.workspace}, not in {workspace}.")

    def manifest(self, name: str) -> str:
        return f"{self.folder}/manifests/{name}"

    def data(self, name: str) -> str:
        return f"{self.folder}/data/{name}"

    def pin(self, manifest: str) -> str:
        return f"{TABLES}/{self.name}/{manifest}"


def output_name(table: str) -> str:
    return f"the table {table}"


def writer_of(path: str) -> str | None:
    """Given a path within the folder of all tables. `None` for a file that is not ours."""
    ours = re.fullmatch(rf"[^/]+/(?:data|manifests)/({JOB_ID})\.[^/]+", path)
    return ours[1] if ours else None


def name_of_folder(folder: str) -> str | None:
    name = re.sub("!([a-z])", lambda match: match[1].upper(), folder)
    return name if _NAME.fullmatch(name) else None
