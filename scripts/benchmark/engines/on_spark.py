"""PySpark in local mode.

Its wheel has no S3 connector, so on S3 the tasks read their files with s3fs or Arrow.
"""

from contextlib import contextmanager
from operator import add
from pathlib import Path

from pyspark.sql import SparkSession
from pyspark.sql import functions as sf

from scripts.benchmark import programs
from scripts.benchmark.engines import by_hand
from scripts.benchmark.engines.by_hand import CORES, PARTITIONS

SETTINGS = {
    "spark.driver.host": "127.0.0.1",
    "spark.driver.bindAddress": "127.0.0.1",
    "spark.driver.memory": "8g",
    "spark.ui.enabled": "false",
    "spark.ui.showConsoleProgress": "false",
    "spark.python.worker.memory": "2g",
    "spark.sql.shuffle.partitions": PARTITIONS,
    "spark.sql.execution.arrow.maxRecordsPerBatch": 100_000,
}


@contextmanager
def started():
    with SparkSession.builder.master(f"local[{CORES}]").config(map=SETTINGS).getOrCreate():
        yield


def _spark():
    return SparkSession.active()


def _each_file(folder, schema, read):
    """A frame of the Arrow tables that `read` makes of the files."""
    paths = by_hand.files_in(folder)

    def read_numbered(batches):
        for batch in batches:
            for number in batch["id"].to_pylist():
                yield from read(paths[number]).to_batches(max_chunksize=100_000)

    return _spark().range(len(paths), numPartitions=len(paths)).mapInArrow(read_numbered, schema)


def _read(folder, **types):
    """The named columns of Parquet files."""
    if not by_hand.on_s3(folder):
        return _spark().read.parquet(folder).select(*types)
    schema = ", ".join(f"{name} {kind}" for name, kind in types.items())
    return _each_file(folder, schema, lambda path: by_hand.read_table(path, list(types)))


def _count_words(folder):
    def count(paths):
        lines = (line for path in paths for line in by_hand.lines_of(path))
        return by_hand.summed(lines, programs.words).items()

    paths = _spark().sparkContext.parallelize(by_hand.files_in(folder), CORES)
    return paths.mapPartitions(count).reduceByKey(add).collect()


def _map_reduce(folder, mapper, reducer, gather=by_hand.flat_pairs, value_type="long"):
    import pyarrow as pa

    def map_file(path):
        return pa.table(gather(by_hand.lines_of(path), mapper))

    def reduce_partition(batches):
        if batches := list(batches):
            records = by_hand.reduced(pa.Table.from_batches(batches), reducer)
            yield pa.record_batch(by_hand.as_columns(records))

    pairs = _each_file(folder, f"key string, value {value_type}", map_file)
    partitions = pairs.repartition(PARTITIONS, "key")
    return partitions.mapInArrow(reduce_partition, "c0 string, c1 long, c2 long").toArrow()


def tiny(data, out):
    return _count_words(f"{data}/note")


def wordcount(data, out):
    return _count_words(f"{data}/words")


def sessions(data, out):
    return _map_reduce(f"{data}/logs", programs.visits, programs.count_sessions)


def inverted(data, out):
    return _map_reduce(f"{data}/documents", programs.mentions, programs.posting_list)


def nested(data, out):
    reducer = by_hand.unpickling(programs.total_baskets)
    return _map_reduce(
        f"{data}/baskets", programs.baskets, reducer, by_hand.pickled_pairs, "binary"
    )


def rules(data, out):
    paths = _spark().sparkContext.parallelize(by_hand.files_in(f"{data}/scans"), CORES)
    return paths.flatMap(by_hand.violations).collect()


def _repeated(scans):
    return scans.groupBy("barcode").count().filter("count > 1").collect()


def duplicates(data, out):
    return _repeated(_read(f"{data}/scans", barcode="string"))


def distribute(data, out):
    scans = _spark().read.parquet(f"{data}/scans").repartition(PARTITIONS, "barcode")
    scans.write.bucketBy(PARTITIONS, "barcode").saveAsTable(Path(out).name, path=out)


def indexed(data, out):
    # The catalog died with the process that wrote the table, so declare its buckets again.
    name = Path(out).name
    _spark().sql(
        f"CREATE TABLE {name} (barcode string) USING parquet "
        f"CLUSTERED BY (barcode) INTO {PARTITIONS} BUCKETS LOCATION '{out}'"
    )
    return _repeated(_spark().table(name))


def interlace(data, out):
    containers = _spark().read.parquet(f"{data}/scans").groupBy("container")
    first, last = sf.min("position").alias("first"), sf.max("position").alias("last")
    return (
        containers.agg(first, last, sf.count("*").alias("n")).filter("last - first >= n").collect()
    )


def join(data, out):
    items = _read(f"{data}/lineitem", l_orderkey="long", l_quantity="decimal(15,2)")
    orders = _read(f"{data}/orders", o_orderkey="long", o_orderpriority="string")
    joined = items.join(sf.broadcast(orders), items.l_orderkey == orders.o_orderkey)
    return joined.groupBy("o_orderpriority").sum("l_quantity").collect()


def skewed(data, out):
    payments, accounts = (_spark().read.parquet(f"{data}/{n}") for n in ("payments", "accounts"))
    return (
        payments.join(sf.broadcast(accounts), "account").groupBy("segment").sum("cents").collect()
    )


def sort(data, out):
    _spark().read.parquet(f"{data}/records").sort("key").write.parquet(out)
