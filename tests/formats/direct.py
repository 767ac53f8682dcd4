"""Runs a reader's stages in this process, which is quick enough for property tests."""

import pickle
from collections import Counter
from dataclasses import dataclass, field
from types import SimpleNamespace

import polars as pl

from cmr.dataflow.builder import Builder, Demand
from cmr.errors import DataError
from cmr.formats import jsonl, text
from cmr.formats.csv import CsvSource
from cmr.formats.jsonl_table import JsonlSource
from cmr.formats.listing import patterns
from cmr.formats.parquet import ParquetSource
from cmr.protocol.records import TaskId
from cmr.services.routing import RoutingStore, absolute
from cmr.settings import Settings
from cmr.task.context import Task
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
        self.builder = Builder(self.access, Settings(split_bytes=self.split_bytes), "job", 2)
        self.notes = []

    def lines(self, paths, encoding="utf-8", errors="strict"):
        return self.run(text.lines(self.builder, patterns(paths), encoding, errors))

    def values(self, paths):
        return self.run(jsonl.values(self.builder, patterns(paths), "utf-8"))

    def csv(self, paths, columns=None, **options):
        return self.table(CsvSource(patterns(paths), **options), columns)

    def jsonl(self, paths, columns=None, **options):
        return self.table(JsonlSource(patterns(paths), **options), columns)

    def parquet(self, paths, columns=None, filters=()):
        return self.table(ParquetSource(patterns(paths)), columns, filters)

    def table(self, node, columns, filters=()):
        demand = Demand(None if columns is None else frozenset(columns), filters=tuple(filters))
        self.frames = self.run(self.builder.compile([(node, demand)])[0])
        return pl.concat(self.frames)

    def run(self, stream):
        self.stream = stream
        self.builder.put_files({})
        try:
            for program in self.builder.programs:
                tasks = [(part, self.task()) for part in program.plan(self.task())]
                for part, task in tasks:
                    program.run(part.detail, task)
                self.notes.append(pickle.dumps([task.note for _, task in tasks]))
            flow, items = pickle.loads(pickle.dumps(stream.flow)), []
            parts = flow.plan(self.task())
            assert len(parts) == stream.parts
            for part in parts:
                items += flow.read(part.detail, task := self.task())
                self.skipped += task.skipped
                self.metrics += task.metrics
        except RecordError as error:
            raise DataError(f"{error.failure.place}: {error.failure.message}") from None
        return items

    def task(self):
        request = Request(
            *(self.access.url, TaskId("job", 0, 0), "attempt", None, self.budget_bytes, "label"),
            max_bad_records=self.max_bad_records,
        )
        task = Task(request, self.access)
        task.notes = lambda stage: pickle.loads(self.notes[stage])
        return task

    @property
    def skipped_lines(self):
        return sorted(int(s.place.rpartition(" ")[2].replace(",", "")) for s in self.skipped)


def put(path, data):
    RoutingStore().put(absolute(path), data.encode() if isinstance(data, str) else data)
    return path
