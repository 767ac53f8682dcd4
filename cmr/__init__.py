"""Cloud MapReduce: batch jobs over S3 with no master and no cluster."""

from importlib import import_module
from typing import TYPE_CHECKING

from cmr.errors import (
    AccessError,
    DataError,
    Error,
    JobFailedError,
    ServiceError,
    UsageError,
)

if TYPE_CHECKING:
    from cmr.client.job import Job, attach, last_job
    from cmr.connectors.interfaces import Sink, Source
    from cmr.mapreduce.dataset import Dataset
    from cmr.mapreduce.sources import (
        from_items,
        read,
        read_files,
        read_jsonl,
        read_queue,
        read_text,
    )
    from cmr.settings import configure
    from cmr.shipping.capture import per_process
    from cmr.task.context import current_file, increment

__version__ = "0.2.0"
__all__ = [
    "AccessError",
    "DataError",
    "Dataset",
    "Error",
    "Job",
    "JobFailedError",
    "ServiceError",
    "Sink",
    "Source",
    "UsageError",
    "attach",
    "configure",
    "current_file",
    "from_items",
    "increment",
    "last_job",
    "per_process",
    "read",
    "read_files",
    "read_jsonl",
    "read_queue",
    "read_text",
]

# Loaded on first use, so that `cmr --help` and task processes pay only for what they need.
_HOMES = {
    "cmr.client.job": ("Job", "attach", "last_job"),
    "cmr.connectors.interfaces": ("Sink", "Source"),
    "cmr.mapreduce.dataset": ("Dataset",),
    "cmr.mapreduce.sources": (
        "from_items",
        "read",
        "read_files",
        "read_jsonl",
        "read_queue",
        "read_text",
    ),
    "cmr.settings": ("configure",),
    "cmr.shipping.capture": ("per_process",),
    "cmr.task.context": ("current_file", "increment"),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for home, names in _HOMES.items():
            if name in names:
                globals()[name] = getattr(import_module(home), name)
                return globals()[name]
        tables = ". Tables are read by gridbatch_ops" * (name in ("read_csv", "read_parquet"))
        raise AttributeError(f"module 'cmr' has no attribute {name!r}{tables}")

    def __dir__() -> list[str]:
        return __all__
