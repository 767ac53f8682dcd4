"""Named runs. The nth job of a script under a name is the nth job of its last run under it."""

import sys
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from hashlib import sha256

from cmr.errors import UsageError
from cmr.protocol import jobs, rows
from cmr.protocol.records import JobRow
from cmr.services.interfaces import Key
from cmr.services.records import Record
from cmr.shipping.modules import main_script
from cmr.task.request import Access

NAMES = "names"
_started: Counter[tuple[str, str]] = Counter()


class NameRow(Record):
    job: str
    slots: int
    """What it was planned for. A rerun must number its stages in the same way."""
    fingerprint: str


@dataclass(frozen=True)
class Place:
    """One job's place in a named run."""

    name: str
    number: int
    seen: str | None
    job: JobRow | None
    """The job of an earlier run, unless gc has removed it or it was never stored."""

    @property
    def row(self) -> NameRow:
        return NameRow.load(self.seen or "")

    def take(self, access: Access, row: NameRow) -> None:
        key = _key(self.name, self.number)
        access.call(rows.swap, key, self.seen, row.dump())
        if access.call(rows.get, key) != row.dump():
            raise UsageError(f"Another process has just started the run {self.name}. Try again.")

    def require_same(self, fingerprint: str) -> None:
        if fingerprint != self.row.fingerprint:
            raise UsageError(
                f"Job {self.number} of the run {self.name} is {self.row.job}, which had other "
                "code, arguments, inputs or outputs. To start afresh, choose another name."
            )


def next_place(access: Access, name: str) -> Place:
    _started[access.url, name] += 1
    number = _started[access.url, name]
    seen = access.call(rows.get, _key(name, number))
    job = access.call(jobs.find, NameRow.load(seen).job) if seen else None
    return Place(name, number, seen, None if job is None or job.expired else job)


def fingerprint(traits: Iterable[str]) -> str:
    script = main_script()
    command = (script.read_bytes(), sys.argv[1:]) if script else None
    return sha256(repr((command, sorted(traits))).encode()).hexdigest()


def _key(name: str, number: int) -> Key:
    return Key(NAMES, f"{name}/{number}")
