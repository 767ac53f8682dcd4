"""Read back what pandas, PyArrow, DuckDB and PySpark write with their defaults, type by type.

CSV and JSON record no types. A column that comes back in another is read again with `schema=`,
set to the type that its Parquet file has. What a writer does not keep there is left out, such as
a list in CSV. Spark's CSV is read with `escape_char`, as the error without it says to.
PySpark runs in the benchmark's environment.
"""

import argparse
import datetime as dt
import os
import struct
import sys
import tempfile
import uuid
import warnings
from collections import Counter
from contextlib import redirect_stderr, suppress
from decimal import Decimal
from functools import partial
from io import StringIO
from pathlib import Path

import polars as pl
import pyarrow as pa

from scripts.benchmark import processes

FORMATS = ("parquet", "csv", "jsonl")
WHEN = dt.datetime(2024, 2, 29, 13, 14, 15, 123456)
INSTANT = WHEN.replace(tzinfo=dt.UTC)
POINT = pa.struct({"x": pa.int64(), "name": pa.string()})

# Each with its type in Arrow, and its values. A null follows them.
COLUMNS = {
    "boolean": (pa.bool_(), [True, False]),
    **{f"int{n}": (f"int{n}", [-(2 ** (n - 1)), 2 ** (n - 1) - 1]) for n in (8, 16, 32, 64)},
    **{f"uint{n}": (f"uint{n}", [0, 2**n - 1]) for n in (8, 16, 32, 64)},
    "float32": (pa.float32(), [1.5, -0.25]),
    "float64": (pa.float64(), [0.1, -1e300, 1e-7, 123456789.125]),
    "infinity": (pa.float64(), [1.5, float("inf"), float("-inf")]),
    "decimal": (pa.decimal128(9, 2), [Decimal("1234567.89"), Decimal("-0.10")]),
    "decimal38": (pa.decimal128(38, 10), [Decimal("1234567890123456789012345678.0123456789")]),
    "text": (pa.string(), ["plain", "é漢🙂", "a,b"]),
    "quotes": (pa.string(), ['say "hi", twice', "back\\slash"]),
    "line_break": (pa.string(), ["one\ntwo", "three"]),
    "empty_text": (pa.string(), ["", "a"]),
    "category": (pa.dictionary(pa.int32(), pa.string()), ["b", "a", "b"]),
    "binary": (pa.binary(), [b"\x00\xff", b"abc"]),
    "uuid": (pa.uuid(), [uuid.UUID(int=2**127 + 5).bytes]),
    "json": (pa.json_(), ['{"a":1}']),
    "date": (pa.date32(), [WHEN.date(), dt.date(1900, 1, 1), dt.date(9999, 12, 31)]),
    "date64": (pa.date64(), [WHEN.date()]),
    "time": (pa.time64("us"), [WHEN.time(), dt.time()]),
    "timestamp": (pa.timestamp("us"), [WHEN, dt.datetime(1969, 1, 1), dt.datetime(9999, 12, 31)]),
    "seconds": (pa.timestamp("s"), [WHEN.replace(microsecond=0)]),
    "nanoseconds": (pa.timestamp("ns"), [WHEN]),
    "utc": (pa.timestamp("us", "UTC"), [INSTANT]),
    "zone": (pa.timestamp("us", "America/New_York"), [INSTANT]),
    "offset": (pa.timestamp("us", "+05:30"), [INSTANT]),
    "duration": (pa.duration("us"), [dt.timedelta(days=2, milliseconds=5)]),
    "list": (pa.list_(pa.int64()), [[1, None, 3], []]),
    "array": (pa.list_(pa.float64(), 2), [[0.5, 1.5]]),
    "struct": (POINT, [{"x": 1, "name": "a"}, {"x": 2, "name": "b"}]),
    "map": (pa.map_(pa.string(), pa.int64()), [{"a": 1, "b": 2}, {"c": 3}, {}]),
    "nested": (pa.list_(pa.struct({"p": POINT})), [[{"p": {"x": 1, "name": "a"}}]]),
    "null": (pa.null(), [None]),
}

# Where a writer stores something else than it was given, and how the value follows from that.
STORED_AS = {
    ("duckdb", "duration"): lambda v: dt.timedelta(*_interval(*struct.unpack("<3I", v))),
    ("spark", "duration"): lambda v: dt.timedelta(microseconds=v),
    **{("spark", n): lambda v: v.replace(tzinfo=dt.UTC) for n in ("utc", "zone", "offset")},
}


_ZONED = {"utc", "zone", "offset"}
_TIMESTAMPS = {"timestamp", "seconds", "nanoseconds", *_ZONED}
_NO_STANDARD_TEXT = {"binary", "uuid", "duration"}
NOT_KEPT = {
    "csv": {*_NO_STANDARD_TEXT, "list", "array", "struct", "map", "nested"},
    "jsonl": _NO_STANDARD_TEXT,
    ("pandas", "csv"): {"empty_text"},  # It is written as a null is.
    # It writes a null, a list of pairs, and integers.
    ("pandas", "jsonl"): {"infinity", "map", "date", "date64", *_TIMESTAMPS},
}


def _interval(months, days, milliseconds):
    return 30 * months + days, 0, 1000 * milliseconds


def table_of(name):
    kind, values = COLUMNS[name]
    return pa.table({"id": range(len(values) + 1), "value": pa.array([*values, None], kind)})


def by_pandas(table, format, path):
    import pandas as pd

    # NumPy's integers have no null.
    nullable = {
        pa.type_for_alias(f"{u}int{n}"): f"{u.upper()}Int{n}"
        for u in ("", "u")
        for n in (8, 16, 32, 64)
    }
    frame = table.to_pandas(
        types_mapper=lambda kind: (
            pd.api.types.pandas_dtype(nullable[kind])
            if kind in nullable
            else pd.ArrowDtype(kind)
            if pa.types.is_nested(kind)
            else None
        )
    )
    if format == "jsonl":
        frame.to_json(path, orient="records", lines=True)
    else:  # Of such an index, Parquet gets only a note in the footer.
        frame = frame.drop(columns="id").rename_axis("id")
        getattr(frame, f"to_{format}")(path)


def by_pyarrow(table, format, path):
    from pyarrow import csv, parquet

    {"parquet": parquet.write_table, "csv": csv.write_csv}[format](table, path)


def by_duckdb(table, format, path):
    import duckdb

    with duckdb.connect(config={"autoinstall_known_extensions": False}) as database:
        database.register("given", table)
        database.sql(f"copy given to '{path}' (format {format.replace('jsonl', 'json')})")


def by_spark(spark, table, format, path):
    frame = spark.createDataFrame(table).coalesce(1)
    frame.write.save(path, format.replace("jsonl", "json"), header=True)


def write_all(write, folder):
    """A file has its final name only if the writer could write it."""
    folder.mkdir()
    for name in COLUMNS:
        for format in FORMATS:
            with suppress(Exception), warnings.catch_warnings(action="ignore"):
                write(table_of(name), format, draft := f"{folder}/draft-{name}.{format}")
                os.rename(draft, folder / f"{name}.{format}")


def write_with_spark(folder):
    from pyspark.sql import SparkSession

    from scripts.benchmark.engines import on_spark

    with on_spark.started():
        spark = SparkSession.active()
        spark.conf.set("spark.sql.timestampType", "TIMESTAMP_NTZ")  # For times with no zone.
        write_all(partial(by_spark, spark), folder)


def verdict(writer, folder, name, format):
    """One word, and what came back if that was not right."""
    import cmr
    import gridbatch_ops as gb

    path, wanted = folder / f"{name}.{format}", [*COLUMNS[name][1], None]
    if not path.exists():
        return "unwritten", None
    if name in NOT_KEPT.get(format, set()) | NOT_KEPT.get((writer, format), set()):
        return "not kept", None
    if writer == "spark" and format != "parquet" and name in _TIMESTAMPS:  # It cuts them short.
        wanted = [v and v.replace(microsecond=v.microsecond // 1000 * 1000) for v in wanted]

    def read(**options):
        if (writer, format) == ("spark", "csv"):
            options["escape_char"] = "\\"
        try:
            with redirect_stderr(StringIO()):
                frame = getattr(gb, f"read_{format}")(path, **options).collect()
        except (cmr.DataError, cmr.JobFailedError, cmr.UsageError) as error:
            return " ".join(str(error).replace(f"{folder}/", "").split())[:300]
        if frame["id"].to_list() != list(range(len(wanted))):
            return f"the rows {frame.rows()}"
        values = [row.get("value") for row in frame.to_dicts()]  # Spark's JSON leaves nulls out.
        if format == "parquet" and (restore := STORED_AS.get((writer, name))):
            return [None if value is None else restore(value) for value in values]
        return values

    if (found := read()) == wanted:
        return "equal", None
    if format != "parquet" and (typed := folder / f"{name}.parquet").exists():
        dtype = (
            pl.Datetime("us", "UTC") if name in _ZONED else gb.read_parquet(typed).schema["value"]
        )
        stated = read(schema={"value": dtype})
        if stated == wanted:
            return "equal with schema=", None
        found = f"{found}; with schema=, {stated}"
    return "different", found


def main():
    writers = {"pandas": by_pandas, "pyarrow": by_pyarrow, "duckdb": by_duckdb, "spark": None}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--writers", nargs="+", choices=writers, default=list(writers))
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    parser.add_argument("--as-spark", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.as_spark:
        return write_with_spark(options.as_spark)

    import cmr

    failed = False
    with tempfile.TemporaryDirectory() as scratch:
        cmr.configure(workspace=f"{scratch}/workspace", slots=1)
        for writer in options.writers:
            folder = Path(scratch, writer)
            if writer == "spark":
                processes.install_peers()
                command = [
                    processes.PEERS_PYTHON,
                    "-m",
                    "scripts.round_trips",
                    "--as-spark",
                    folder,
                ]
                processes.run(command, Path(scratch), {"TZ": "UTC"}, 900)
            else:
                write_all(writers[writer], folder)
            for format in options.formats:
                found = {name: verdict(writer, folder, name, format) for name in COLUMNS}
                counts = Counter(word for word, _ in found.values())
                print(f"{writer}, {format}:", ", ".join(f"{n} {w}" for w, n in counts.items()))
                if 0 < counts["unwritten"] < len(found):
                    print("  unwritten:", *(n for n, (w, _) in found.items() if w == "unwritten"))
                for name, (word, values) in found.items():
                    if word == "different":
                        print(f"  {name}: {values}", flush=True)
                failed |= bool(counts["different"] or (format == "parquet" and not counts["equal"]))
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
