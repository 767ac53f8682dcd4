"""Runs a reader's stages in this process, which is quick enough for property tests."""

import functools
import operator
import os
import pickle
from collections import Counter
from dataclasses import dataclass, field
from types import SimpleNamespace

import polars as pl

import cmr
import gridbatch_ops as gb
from cmr.connectors.interfaces import Pushdown
from cmr.connectors.submission import Submission
from cmr.errors import DataError
from cmr.protocol.records import TaskId
from cmr.services.routing import RoutingStore, absolute
from cmr.settings import Settings
from cmr.task.context import Task, running
from cmr.task.failures import RecordError
from cmr.task.request import Request


@dataclass
class Direct:
    split_bytes: int | None = None
    budget_bytes: int = 1 << 30
    max_bad_records: int = 0

    skipped: list = field(default_factory=list)
    metrics: Counter = field(default_factory=Counter)
    frames: list = field(default_factory=list)

    def __post_init__(self):
        self.access = SimpleNamespace(url=absolute(".cmr"), store=RoutingStore())
        self.job = Submission(
            self.access, Settings(split_bytes=self.split_bytes), os.urandom(4).hex(), 2
        )

    def lines(self, paths, encoding="utf-8", errors="strict"):
        return self.run(cmr.read_text(paths, encoding, errors).node)

    def values(self, paths):
        return self.run(cmr.read_jsonl(paths).node)

    def csv(self, paths, columns=None, **options):
        return self.table(gb.read_csv(paths, **options), columns)

    def jsonl(self, paths, columns=None, **options):
        return self.table(gb.read_jsonl(paths, **options), columns)

    def parquet(self, paths, columns=None, filters=()):
        return self.table(gb.read_parquet(paths), columns, filters)

    def table(self, table, columns, filters=()):
        predicate = functools.reduce(operator.and_, filters) if filters else None
        self.frames = self.run(table.node, columns, predicate)
        return pl.concat(self.frames)

    def run(self, read, columns=None, predicate=None):
        return self.read(self.prepared(read, columns, predicate), columns, predicate)

    def prepared(self, read, columns=None, predicate=None):
        wanted = None if columns is None else frozenset(columns)
        reader = read.reader(self.job, *read.arguments)
        self.reader = reader = reader.prepared(self.job, Pushdown(wanted, predicate=predicate))
        self.job.put_files({})
        return pickle.loads(pickle.dumps(reader))

    def read(self, reader, columns=None, predicate=None):
        items = []
        try:
            if getattr(reader, "infers_schema", False):
                findings = [
                    self.in_a_task(reader.infer, p.detail)
                    for p in self.in_a_task(reader.inference_splits)
                ]
                reader = reader.informed(pickle.loads(pickle.dumps(findings)))
            self.parts = self.in_a_task(reader.splits, columns, predicate, None)
            for part in self.parts:
                items += self.in_a_task(lambda detail: list(reader.read(detail)), part.detail)
                self.skipped += self.last_task.skipped
                self.metrics += self.last_task.metrics
        except RecordError as error:
            raise DataError(f"{error.failure.place}: {error.failure.message}") from None
        return items

    def in_a_task(self, function, *arguments):
        self.last_task = self.task()
        with running(self.last_task):
            return function(*arguments)

    def task(self):
        request = Request(
            *(
                self.access.url,
                TaskId(self.job.id, 0, 0),
                "attempt",
                None,
                self.budget_bytes,
                "label",
            ),
            max_bad_records=self.max_bad_records,
        )
        return Task(request, self.access)

    @property
    def skipped_lines(self):
        return sorted(int(s.place.rpartition(" ")[2].replace(",", "")) for s in self.skipped)


def put(path, data):
    RoutingStore().put(absolute(path), data.encode() if isinstance(data, str) else data)
    return path
