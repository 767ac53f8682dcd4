"""The stored format of a table. docs/tables.md describes it, and every release must read it."""

import re
from typing import NamedTuple

import polars as pl
from pydantic import Field

from cmr.errors import UsageError
from cmr.frames.batches import decode
from cmr.protocol.names import JOB_ID
from cmr.services.interfaces import TABLES, LedgerKey
from cmr.services.records import VersionedModel
from cmr.shuffle.index import Index

_NAME = re.compile(r"\w[\w.-]{0,99}", re.ASCII)


class DataFile(NamedTuple):
    name: str
    chunk: int
    """Always 0 in a plain table, whose files are its chunks."""
    rows: int
    size: int


class Manifest(VersionedModel):
    """One version of a table. It never changes."""

    version: int = 0
    previous: str | None = None
    created: float = 0
    dropped: bool = False
    arrow_schema: bytes = b""
    index: Index | None = None
    files: list[DataFile] = Field(default_factory=list)
    writers: list[str] = Field(default_factory=list)
    """Who has committed, so that a repeated commit adds nothing. It outlives a drop."""
    tokens: list[str] = Field(default_factory=list)
    origin: str = ""
    """Who last replaced the table by rows that did not come from it."""

    @property
    def rows(self) -> int:
        return sum(file.rows for file in self.files)

    @property
    def polars_schema(self) -> pl.Schema:
        return decode(self.arrow_schema).schema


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
