"""Named runs. The nth job of a script under a name is the nth job of its last run under it."""

import os
import sys
from collections import Counter, defaultdict
from dataclasses import dataclass

from pydantic import Field

from cmr.client.progress import say
from cmr.dataflow.builder import Builder
from cmr.errors import UsageError
from cmr.protocol import jobs, rows
from cmr.protocol.records import JobRow
from cmr.report.words import duration
from cmr.services.interfaces import Key
from cmr.services.records import Record
from cmr.shipping.digests import digest
from cmr.shipping.module_globals import changed_globals
from cmr.shipping.modules import main_script
from cmr.task.request import Access

NAMES = "names"
_TOKEN_PREFIX = "cmr-run/"

_runs: defaultdict[tuple[str, str], list["Place"]] = defaultdict(list)
_appends: Counter[tuple[str, str, str]] = Counter()


class NameRow(Record):
    job: str
    plan: dict[str, str] = Field(default_factory=dict)
    """A digest of each thing that decides the answer, by what a user would call it."""
    inputs: str = ""
    fetched: tuple[int, ...] = ()
    writers: dict[str, str | None] = Field(default_factory=dict)
    """For each output, whose it is once the job has succeeded."""


@dataclass(eq=False)
class Place:
    """One job's place in a named run."""

    access: Access
    name: str
    job: str | None = None
    _seen: str | None = None

    @property
    def _run(self) -> list["Place"]:
        return _runs[self.access.url, self.name]

    @property
    def _number(self) -> int:
        return self._run.index(self) + 1

    def earlier_job(self, builder: Builder, new: NameRow) -> JobRow | None:
        """The job of an earlier run that serves in this one's place. The builder is given to it."""
        self._seen = self.access.call(rows.get, self._key)
        old = NameRow.load(self._seen) if self._seen else None
        job = self.access.call(jobs.find, old.job) if old else None
        if old is None or job is None or job.expired:
            return None
        which = f"Job {self._number} of the run {self.name}, {job.id},"
        if changed := [part for part, value in new.plan.items() if old.plan.get(part) != value]:
            raise UsageError(
                f"{which} had other {'; other '.join(changed)}. "
                "To start afresh, choose another name."
            )
        if job.state != "succeeded":
            say(f"{which} is not finished. Going on with it.")
        elif gone := self._lost_output(builder, old, job):
            say(f"{which} wrote {gone}, which has been deleted or replaced. Running it again.")
            return None
        else:
            age = duration(max(self.access.call(rows.now) - (job.ended or 0), 0))
            say(f"{which} succeeded {age} ago. Reusing its result.")
        if new.inputs != old.inputs:
            say("Its input has changed since, and is not read again. For that, use another name.")
        self.job = builder.job = job.id
        builder.fetched[:] = old.fetched
        return job

    def take(self, row: NameRow) -> None:
        self.access.call(rows.swap, self._key, self._seen, row.dump())
        if self.access.call(rows.get, self._key) != row.dump():
            raise UsageError(f"Another process has just started the run {self.name}. Try again.")
        self.job = row.job

    @property
    def _key(self) -> Key:
        return Key(NAMES, f"{self.name}/{self._number}")

    def _lost_output(self, builder: Builder, old: NameRow, job: JobRow) -> str | None:
        for name, output in builder.outputs.items():
            writer = output.writer()
            if writer is None or not (writer == old.writers[name] or self._is_later(writer, job)):
                return name
        return None

    def _is_later(self, writer: str, job: JobRow) -> bool:
        """A run may replace its own output."""
        if not writer or writer in [place.job for place in self._run]:
            return False
        other = self.access.call(jobs.find, writer)
        return other is not None and other.name == self.name and other.created > job.created


def next_place(access: Access, name: str) -> Place:
    _runs[access.url, name].append(place := Place(access, name))
    return place


def token_for_append(access: Access, name: str, table: str, rows: object, used: list[str]) -> str:
    """A frame is appended with no job, so a token stands for its place in the run."""
    _appends[access.url, name, table] += 1
    place = f"{_TOKEN_PREFIX}{name}/{_appends[access.url, name, table]}/"
    token = place + digest([rows])[:16]
    if token in used:
        say(f"The run {name} has appended these rows to {table} before. Reusing its result.")
    elif any(other.startswith(place) for other in used):
        raise UsageError(
            f"At this point the run {name} appended other rows to {table}. "
            "To start afresh, choose another name."
        )
    return token


def describe(builder: Builder, modules: str | None) -> NameRow:
    script, settings = main_script(), builder.settings
    variables = {name: os.environ.get(name) for name in settings.env}
    plan: dict[str, list[object]] = {
        "code": [script and script.read_bytes(), modules],
        "arguments": [script and sys.argv[1:]],
        "steps, paths, captured values or variables": [*builder.declared, variables],
        "globals of its modules": [changed_globals()],
        "outputs": list(builder.outputs),
        "max_bad_records": [settings.max_bad_records],
    }
    return NameRow(
        job=builder.job,
        plan={part: digest(values) for part, values in plan.items()},
        inputs=digest([*(f"{e.url} {e.version}" for e in builder.inputs), *builder.pins]),
        fetched=tuple(builder.fetched),
        writers={
            name: builder.job if output.replaced else output.writer()
            for name, output in builder.outputs.items()
        },
    )
