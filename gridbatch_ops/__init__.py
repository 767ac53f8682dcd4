"""GridBatch: table operators that compile into Cloud MapReduce jobs."""

from cmr.shuffle.index import Index
from gridbatch_ops.lazy_table import Table, concat, save, write_parquet
from gridbatch_ops.operators.distribute import everywhere
from gridbatch_ops.sources import (
    from_dataset,
    from_frame,
    read,
    read_csv,
    read_delta,
    read_iceberg,
    read_jsonl,
    read_parquet,
)
from gridbatch_ops.stored_table import StoredTable, create_table, drop_table, table, tables

__all__ = [
    "Index",
    "StoredTable",
    "Table",
    "concat",
    "create_table",
    "drop_table",
    "everywhere",
    "from_dataset",
    "from_frame",
    "read",
    "read_csv",
    "read_delta",
    "read_iceberg",
    "read_jsonl",
    "read_parquet",
    "save",
    "table",
    "tables",
    "write_parquet",
]
