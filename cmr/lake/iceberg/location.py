"""Where an Iceberg table is: in a catalog, or at a metadata file."""

import os
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from cmr.connectors.submission import Submission
from cmr.errors import UsageError
from cmr.lake.tables import TableLocation, Version, require_extra, store_url
from cmr.services.interfaces import Store

if TYPE_CHECKING:
    from pyiceberg.table import Table


class IcebergLocation(TableLocation):
    version_noun = "snapshot"

    def load(self, store: Store, number: int | None = None) -> Version:
        from cmr.lake.iceberg.log import IcebergVersion

        return IcebergVersion(self, self.table(store), store, number)

    def table(self, store: Store) -> "Table":
        raise NotImplementedError


@dataclass(frozen=True)
class MetadataFile(IcebergLocation):
    name: str

    def __str__(self) -> str:
        return f"the Iceberg table {self.name}"

    def table(self, store: Store) -> "Table":
        from cmr.lake.iceberg.catalogs import static_table

        return static_table(self.name, store)

    def for_workers(self, job: Submission) -> TableLocation:
        raise UsageError(
            "Only a catalog can commit. Give write_iceberg a table that one has loaded."
        )


@dataclass(frozen=True)
class InCatalog(IcebergLocation):
    catalog_name: str
    identifier: tuple[str, ...]
    catalog: Any = field(repr=False)
    """The user's own in the script, and a `CatalogRecipe` for workers."""

    @property
    def name(self) -> str:  # type: ignore[override]
        return f"Iceberg table {'.'.join([self.catalog_name, *self.identifier])}"

    def __str__(self) -> str:
        return f"the Iceberg table {'.'.join(self.identifier)}"

    def __cmr_digest__(self) -> object:
        return self.name

    def table(self, store: Store) -> "Table":
        table: Table = self.catalog.load_table(self.identifier)
        return table

    def for_workers(self, job: Submission) -> TableLocation:
        from cmr.lake.iceberg.catalogs import recipe_for

        return InCatalog(self.catalog_name, self.identifier, recipe_for(self, job))


@dataclass(frozen=True, eq=False)
class CatalogRecipe:
    """How a worker opens a catalog. It finds any secret in its own configuration."""

    name: str
    class_path: str
    properties: dict[str, str]

    def load_table(self, identifier: tuple[str, ...]) -> "Table":
        from cmr.lake.iceberg.catalogs import opened

        return opened(self).load_table(identifier)


def iceberg_location(table: Any) -> IcebergLocation:
    require_extra("iceberg", "pyiceberg", "arro3")
    if isinstance(table, str | os.PathLike):
        return MetadataFile(store_url(os.fspath(table)))
    from pyiceberg.table import StaticTable, Table

    if isinstance(table, StaticTable):
        return MetadataFile(store_url(table.metadata_location))
    if not isinstance(table, Table):
        raise UsageError(
            "An Iceberg table is given as PyIceberg's catalog.load_table(name), or by its metadata "
            f"file, and not as a {type(table).__name__}."
        )
    return InCatalog(table.catalog.name, table.name(), table.catalog)
