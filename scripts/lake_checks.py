"""Checks Delta and Iceberg against other engines, under real kills, and for speed.

    scripts/python -m scripts.lake_checks [peers] [spark] [kills] [scans] [--duckdb PYTHON]
        [--spark PYTHON --jar JAR]

`--duckdb` is a Python with duckdb, pyarrow and the packages duckdb-extension-delta, -iceberg,
-avro and -httpfs. Without it, DuckDB only reads local tables' files. `spark` needs a Python with
PySpark, and Iceberg's runtime jar for that version of Spark.
"""

import argparse
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import chdir
from pathlib import Path

import boto3
import duckdb
import polars as pl

import gridbatch_ops as gb
from scripts.emulators import EMULATORS
from tests.lake.tables import EVERY_TYPE, Delta, Iceberg, assert_same

PARTITIONS = ("int", "flag", "day", "local", "instant", "text")

DUCKDB = """
import duckdb, importlib.resources, os, sys
query, target = sys.argv[1:]
db = duckdb.connect(config={"autoinstall_known_extensions": False})
for name in ("httpfs", "avro", "delta", "iceberg"):
    (found,) = importlib.resources.files(f"duckdb_extension_{name}").rglob("*.duckdb_extension")
    db.load_extension(str(found))
key, secret = os.environ["AWS_ACCESS_KEY_ID"], os.environ["AWS_SECRET_ACCESS_KEY"]
endpoint = os.environ["AWS_ENDPOINT_URL"].removeprefix("http://")
db.sql(f'''CREATE SECRET (TYPE s3, KEY_ID '{key}', SECRET '{secret}', ENDPOINT '{endpoint}',
    REGION 'us-east-1', USE_SSL false, URL_STYLE 'path')''')
db.sql("SET TimeZone = 'UTC'")
db.sql(query).write_parquet(target)
"""

SPARK = """
import json, os, sys
from pyspark.sql import SparkSession
jar, steps = sys.argv[1], json.loads(sys.argv[2])
spark = SparkSession.builder.master("local[1]").config(map={
    "spark.jars": jar, "spark.ui.enabled": "false", "spark.sql.shuffle.partitions": "2",
    "spark.driver.host": "127.0.0.1", "spark.driver.bindAddress": "127.0.0.1",
    "spark.sql.session.timeZone": "UTC",
    "spark.sql.parquet.outputTimestampType": "TIMESTAMP_MICROS",
    "spark.sql.extensions": "org.apache.iceberg.spark.extensions.IcebergSparkSessionExtensions",
    "spark.sql.catalog.c": "org.apache.iceberg.spark.SparkCatalog",
    "spark.sql.catalog.c.type": "hadoop", "spark.sql.catalog.c.warehouse": os.path.abspath("spark"),
}).getOrCreate()
for step in steps:
    if isinstance(step, str):
        spark.sql(step)
    elif step[0] == "save":
        spark.sql(step[1]).write.parquet(step[2])
    else:
        table = spark.read.format("iceberg").load(step[1])
        table.where(step[2]).write.parquet(step[3])
"""

# It makes a commit's process die before or after one call, once.
KILLER = """
import os, signal, sys
from importlib.abc import MetaPathFinder
from importlib.machinery import PathFinder

module, owner, name, when = os.environ["KILL_AT"].split()

def die():
    if not os.path.exists(os.environ["KILLED"]):
        open(os.environ["KILLED"], "w").close()
        if os.environ["KILL_WORKER"]:
            os.kill(int(open(os.environ["KILL_WORKER"]).read()), signal.SIGKILL)
        os.kill(os.getpid(), signal.SIGKILL)

def deadly(real):
    def call(*arguments, **named):
        context = sys.modules.get("cmr.task.context")
        if not (context and context.current_task()):
            return real(*arguments, **named)
        when == "before" and die()
        result = real(*arguments, **named)
        die()
        return result
    return call

class Finder(MetaPathFinder):
    def find_spec(self, wanted, path, target=None):
        if wanted == module:
            spec = PathFinder.find_spec(wanted, path)
            run = spec.loader.exec_module
            def patched(loaded):
                run(loaded)
                holder = loaded if owner == "-" else getattr(loaded, owner)
                setattr(holder, name, deadly(getattr(holder, name)))
            spec.loader.exec_module = patched
            return spec

sys.meta_path.insert(0, Finder())
"""
JOB = """
import os, sys, cmr, gridbatch_ops as gb, polars as pl
from pyiceberg.catalog import load_catalog
open("pid", "w").write(str(os.getpid()))
cmr.configure(name="killed", lease_seconds=2)
kind, table, mode = sys.argv[1:]
rows = gb.from_frame(pl.DataFrame({"id": range(10, 20), "p": ["a", "c"] * 5})).repartition(3)
if kind == "Delta":
    rows.write_delta(table, mode=mode)
else:
    catalog = load_catalog("lake", uri="sqlite:///catalog.db")
    rows.write_iceberg(catalog.load_table(table), mode=mode)
"""
SHARED_STEPS = [
    "cmr.lake.data_files - put_files after",
    "cmr.lake.committing Transaction commit after",
]
STEPS = {
    Delta: [
        "cmr.lake.delta.log DeltaVersion has_job after",
        "deltalake.table DeltaTable create_write_transaction before",
        "deltalake.table DeltaTable create_write_transaction after",
    ],
    Iceberg: [
        "cmr.lake.iceberg.log IcebergVersion has_job after",
        "cmr.lake.iceberg.new_snapshots NewSnapshot add after",
        "cmr.lake.iceberg.new_snapshots NewSnapshot finished after",
        "pyiceberg.serializers ToOutputFile table_metadata after",
        "pyiceberg.catalog.sql SqlCatalog commit_table after",
    ],
}
CREATION = [
    f"deltalake.transaction - create_table_with_add_actions {when}" for when in ("before", "after")
]


def peers(options: argparse.Namespace) -> None:
    boto3.client("s3").create_bucket(Bucket="lake")
    for place in ("lake", "s3://lake"):
        for kind in (Delta, Iceberg):
            for keys in ((), PARTITIONS):
                frame = EVERY_TYPE.with_columns(pl.col("text").str.head(12)) if keys else EVERY_TYPE
                table = kind(frame.schema, keys, f"{place}/{kind.__name__}{len(keys)}")
                table.write(frame)
                table.write(frame, "partitions" if keys else "overwrite")
                assert_same(table.they_read(), frame)
                by_duckdb(table, frame, options.duckdb)
                table.they_append(more := frame.with_columns(pl.col("id") + 3))
                assert_same(table.read().collect(), pl.concat([frame, more]))
                print(f"{kind.__name__} in {place}, {len(keys)} partition columns: equal")


def by_duckdb(table: Delta | Iceberg, frame: pl.DataFrame, python: str | None) -> None:
    if python:
        scan = (
            f"delta_scan('{table.uri}')"
            if isinstance(table, Delta)
            else f"iceberg_scan('{table.theirs.metadata_location}')"
        )
        # Each value is also looked up, which goes by the statistics and partitions.
        plain = [
            c
            for c in frame
            if not c.dtype.is_nested() and not c.dtype.is_float() and c.dtype != pl.Binary
        ]
        terms = " AND ".join(f"\"{c.name}\" = '{c[0]}'" for c in plain)
        query = f"FROM {scan} WHERE id > 1 UNION ALL FROM {scan} WHERE {terms}"
        subprocess.run([python, "-c", DUCKDB, query, "duck.parquet"], check=True)
        assert_same(pl.read_parquet("duck.parquet").cast(frame.schema), frame)
    elif not any(path.startswith("s3:") for path in table.files()):
        paths = [path.removeprefix("file://") for path in table.files()]
        found = duckdb.read_parquet(paths, hive_partitioning=False).pl()
        assert_same(
            found.cast({n: frame.schema[n] for n in found.columns}), frame.select(found.columns)
        )


def spark(options: argparse.Namespace) -> None:
    """Spark changes tables in every way that it can, and reads one of ours."""
    ours = Iceberg(EVERY_TYPE.schema, [("id", "bucket[4]"), ("instant", "day"), "text"])
    for mode in ("append", "overwrite", "partitions"):
        ours.write(EVERY_TYPE, mode)
    lookup = "id in (1, 2, 3) and (text is null or text >= 'a') and (money is null or money < 1)"
    steps: list[object] = [["load", ours.theirs.metadata_location, lookup, "ours"]]
    for version in (1, 2, 3):
        name, how = f"c.n.v{version}", "copy-on-write" if version == 1 else "merge-on-read"
        select = (
            "SELECT cast(id as int) id, concat('ü/', id % 3) p, timestamp_seconds(id * 60) at, "
            "cast(id / 7 as decimal(9, 2)) d, cast(id / 3 as float) f, named_struct('a', id, 'b', "
            "array(named_struct('c', id))) s, map('k', named_struct('x', id)) m FROM range({}, {})"
        )
        steps += [
            f"CREATE TABLE {name} USING iceberg PARTITIONED BY (bucket(4, id), p) TBLPROPERTIES ("
            f"'format-version'='{version}', 'write.delete.mode'='{how}', "
            f"'write.update.mode'='{how}') AS {select.format(0, 100_000)}",
            f"DELETE FROM {name} WHERE id % 7 = 0 OR id BETWEEN 5000 AND 60000",
            f"ALTER TABLE {name} ADD PARTITION FIELD month(at)",
            f"INSERT INTO {name} {select.format(100_000, 101_000)}",
            f"UPDATE {name} SET d = -d WHERE id % 11 = 0",
            f"ALTER TABLE {name} ALTER COLUMN id TYPE bigint",
            f"ALTER TABLE {name} ALTER COLUMN f TYPE double",
            f"ALTER TABLE {name} ALTER COLUMN d TYPE decimal(20, 2)",
            f"ALTER TABLE {name} RENAME COLUMN s.b.element.c TO e",
            f"ALTER TABLE {name} RENAME COLUMN d TO money",
            f"ALTER TABLE {name} DROP COLUMN s.a",
            f"ALTER TABLE {name} ADD COLUMNS (d string, s.a int, m.value.y int)",
            ["save", f"SELECT * FROM {name}", f"v{version}"],
        ]
    command = [options.spark, "-c", SPARK, options.jar, json.dumps(steps)]
    subprocess.run(command, check=True, env=os.environ | {"SPARK_LOCAL_IP": "127.0.0.1"})
    assert_same(pl.read_parquet("ours/*.parquet").cast(EVERY_TYPE.schema), EVERY_TYPE)
    print("Spark reads our Iceberg table: equal")
    for version in (1, 2, 3):
        folder = Path(f"spark/n/v{version}/metadata")
        table = gb.read_iceberg(
            folder / f"v{(folder / 'version-hint.text').read_text()}.metadata.json"
        )
        assert any(folder.parent.rglob("*.puffin")) == (version == 3)
        assert any(folder.parent.rglob("*-deletes.parquet")) == (version == 2)
        expected = pl.read_parquet(f"v{version}/*.parquet")
        assert_same(table.collect(), expected)
        for condition in (pl.col("id") == 100_001, pl.col("money") < -9000, pl.col("f") > 33_000):
            assert_same(table.filter(condition).collect(), expected.filter(condition))
        keys = gb.from_frame(expected.select("id")).distribute("id", 4)
        assert table.index
        assert table.join(keys, "id").count() == len(expected)
        print(f"Spark's Iceberg table of format {version}, {len(expected):,} rows: equal")


def kills(options: argparse.Namespace) -> None:
    """Each step meets the death of its task's process, and then of the whole worker."""
    Path("sitecustomize.py").write_text(KILLER)
    old, here = pl.DataFrame({"id": [1, 2], "p": ["a", "b"]}), Path.cwd()
    kept = {"append": [1, 2], "partitions": [2], "overwrite": []}
    cases = [(kind, step) for kind in STEPS for step in [*STEPS[kind], *SHARED_STEPS]]
    for number, (kind, step) in enumerate([*cases, *((None, step) for step in CREATION)]):
        for whole, mode in ((False, "append"), (True, list(kept)[number % 3])):
            mode = mode if kind else "append"
            with chdir(tempfile.mkdtemp(dir=here)):
                if table := kind and kind(old.schema, ["p"]):
                    table.they_append(old)
                name = table.name if kind is Iceberg else "lake/t"
                variables = {"PYTHONPATH": str(here), "KILL_AT": step}
                variables |= {
                    "KILLED": f"{Path.cwd()}/killed",
                    "KILL_WORKER": f"{Path.cwd()}/pid" * whole,
                }
                command = [sys.executable, "-c", JOB, (kind or Delta).__name__, name, mode]
                for expected in [-signal.SIGKILL] * whole + [0]:
                    done = subprocess.run(
                        command, env=os.environ | variables, capture_output=True, timeout=180
                    )
                    assert done.returncode == expected, done.stderr.decode()
                assert Path("killed").exists(), f"{step} was never reached."
                found = table.they_read() if table else pl.read_delta(name)
                assert sorted(found["id"]) == [*kept[mode] * bool(table), *range(10, 20)], found
            print(
                f"{'worker' if whole else 'task'} killed in {mode}, {step}: each row once",
                flush=True,
            )


def scans(options: argparse.Namespace) -> None:
    id = pl.int_range(options.rows)
    frame = pl.select(
        id=id, k=id.hash(1).cast(pl.Float64), g=id % 1000, s=(id.hash(2) % 10**5).cast(pl.String)
    )
    query = lambda table: table.group_by("g").agg(pl.col("id", "k").sum(), pl.col("s").max())  # noqa: E731
    for kind in (Delta, Iceberg):
        table = kind(frame.schema, (), f"scans/{kind.__name__}")
        table.write(frame)
        paths = [path.removeprefix("file://") for path in table.files()]
        seconds: tuple[list[float], ...] = [], []
        for _ in range(8):
            for taken, source in zip(seconds, (table.read(), gb.read_parquet(paths)), strict=True):
                began = time.perf_counter()
                query(source).collect()
                taken.append(time.perf_counter() - began)
        own, plain = (statistics.median(taken[1:]) for taken in seconds)
        print(
            f"{kind.__name__}, {options.rows:,} rows in {len(paths)} files: {own:.2f} s, "
            f"and {plain:.2f} s as Parquet, which is {own / plain:.2f} times"
        )


def main() -> None:
    checks = {check.__name__: check for check in (peers, spark, kills, scans)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checks", nargs="*", default=["peers", "kills", "scans"])
    for name in ("--duckdb", "--spark", "--jar"):
        parser.add_argument(name, type=os.path.abspath)
    parser.add_argument("--rows", type=int, default=20_000_000)
    options = parser.parse_args()
    for name in [name for name in os.environ if name.startswith(("AWS_", "CMR_"))]:
        del os.environ[name]
    with EMULATORS["moto"]() as variables:
        os.environ.update(variables, AWS_ALLOW_HTTP="true")
        for name in options.checks:
            with tempfile.TemporaryDirectory() as folder, chdir(folder):
                checks[name](options)


if __name__ == "__main__":
    main()
