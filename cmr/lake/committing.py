"""Adding a job's files to a table exactly once, however many attempts try at the same time.

Each try loads the table, looks for the job's id there, and offers the very next version. Of all
the tries that loaded one version, the log takes at most one, and every later try sees it. So the
libraries' own retries are never used: they would offer the files again without looking.
"""

import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from cmr.errors import UnavailableError, UsageError
from cmr.lake.failures import in_doubt
from cmr.lake.tables import (
    Mode,
    NewFile,
    PartitionFilter,
    TableLocation,
    Version,
    WriteSpec,
    scope_of,
    store_url,
)
from cmr.services.interfaces import Store

_TRIES = 30
_LONGEST_PAUSE_SECONDS = 2


@dataclass(frozen=True)
class Transaction:
    location: TableLocation
    mode: Mode
    table_id: str | None
    base: int | None
    """The version that the job began with."""

    def commit(
        self, store: Store, job: str, layout: WriteSpec, find_files: Callable[[], Sequence[NewFile]]
    ) -> None:
        """Raises `UsageError` only if the job's rows are not in the table, and never will be."""
        added = None
        for tried in range(_TRIES):
            with in_doubt(self.location):
                latest = self.location.load(store)
                if latest.has_job(job):
                    return
            with in_doubt(self.location, UsageError):
                if added is None:
                    added = find_files()
                    store.sync([f"{store_url(layout.folder)}/{file.path}" for file in added])
                if latest.table_id and not added and self.mode != "overwrite":
                    return
                self._require_no_conflict(latest, layout, scope_of(self.mode, added))
                if latest.commit(layout, added, self.mode, job):
                    return
            time.sleep(random.uniform(0, min(0.02 * 2**tried, _LONGEST_PAUSE_SECONDS)))
        raise UnavailableError(f"Other writers of {self.location} came first {_TRIES} times.")

    def _require_no_conflict(
        self, latest: Version, layout: WriteSpec, scope: PartitionFilter | None
    ) -> None:
        if self.table_id not in (None, latest.table_id):
            raise self._conflict("dropped or replaced it")
        if latest.table_id and not _still_fits(layout, latest.layout(self.mode)):
            raise self._conflict("changed its columns or its partitioning")
        if scope and latest.number != self.base:
            then, now = (
                None if files is None else {key for key in files if scope(files[key])}
                for files in map(latest.files_at, (self.base, latest.number))
            )
            if then != now:
                raise self._conflict("changed rows that this job would replace")

    def _conflict(self, change: str) -> UsageError:
        return UsageError(
            f"Nothing was written to {self.location}: since the job began, another writer has "
            f"{change}. Run the job again."
        )


def _still_fits(old: WriteSpec, new: WriteSpec) -> bool:
    """Files stay right for a table that has only gained columns which may be null."""
    gained = [field for field in new.fields if field not in old.fields]
    kept = set(zip(old.fields, old.stored, strict=True)) <= set(
        zip(new.fields, new.stored, strict=True)
    )
    return kept and old.partitioning == new.partitioning and not any(f.required for f in gained)
