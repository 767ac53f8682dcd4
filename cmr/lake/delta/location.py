"""Where a Delta table is."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import polars as pl

from cmr.connectors.submission import Submission
from cmr.errors import DataError, UsageError
from cmr.lake.delta.schema import new_layout
from cmr.lake.partitioning import PartitionField
from cmr.lake.tables import TableLocation, Version, WriteSpec, require_extra
from cmr.services.interfaces import Store
from cmr.services.routing import absolute


@dataclass(frozen=True)
class DeltaLocation(TableLocation):
    name: str
    version_noun = "version"

    @classmethod
    def of(cls, uri: Any) -> Self:
        require_extra("delta", "deltalake", "arro3")
        if not isinstance(uri, str | os.PathLike):
            raise UsageError(
                f"A Delta table is given by its folder, not as a {type(uri).__name__}."
            )
        return cls(absolute(uri))

    def __str__(self) -> str:
        return f"the Delta table {self.name}"

    def load(self, store: Store, number: int | None = None) -> Version:
        from cmr.lake.delta.log import DeltaVersion

        return DeltaVersion(self, store, number)

    def for_workers(self, job: Submission) -> Self:
        job.imports.update(["deltalake", "arro3"])
        return self

    def new_layout(self, schema: pl.Schema, partitioning: Sequence[PartitionField]) -> WriteSpec:
        return new_layout(self, schema, partitioning)

    def check_partitions(self, layout: WriteSpec, values: Sequence[pl.Series]) -> None:
        for field, each in zip(layout.partitioning, values, strict=True):
            if each.dtype == pl.String and (each == "").any():
                raise DataError(
                    f"The partition column {field.name!r} holds '', which Delta reads as null. "
                    "Replace it with null, or with other text."
                )
