"""PySpark in local mode.

Its wheel has no S3 connector, so on S3 the tasks read their files with s3fs or Arrow.
"""

import os
from contextlib import contextmanager
from functools import partial
from operator import add
from pathlib import Path

from pyspark.sql import SparkSession
from pyspark.sql import functions as sf

from scripts.benchmark import programs as plain
from scripts.benchmark.engines import by_hand, in_shares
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
    if not by_hand.on_s3(folder) or "SAIL_MODE" in os.environ:  # Sail has a connector.
        return _spark().read.parquet(folder).select(*types)
    schema = ", ".join(f"{name} {kind}" for name, kind in types.items())
    return _each_file(folder, schema, lambda path: by_hand.read_table(path, list(types)))


def _each_share(folder, function):
    return (
        _spark().sparkContext.parallelize(by_hand.shares_of(folder), CORES).map(function).collect()
    )


def _count_words(folder, programs):
    paths, words = (
        _spark().sparkContext.parallelize(by_hand.files_in(folder), CORES),
        programs.words,
    )
    counts = paths.mapPartitions(lambda own: by_hand.words_in(words, own).items())
    return counts.reduceByKey(add).collect()


def _map_reduce(folder, mapper, reducer, gather=by_hand.flat_pairs, value_type="long"):
    import pyarrow as pa

    def map_file(path):
        return pa.table(gather(by_hand.lines_of(path), mapper))

    def reduce_partition(batches):
        if batches := list(batches):
            records = by_hand.reduced(pa.Table.from_batches(batches), reducer)
            yield from by_hand.as_table(records).to_batches()

    pairs = _each_file(folder, f"key string, value {value_type}", map_file)
    partitions = pairs.repartition(PARTITIONS, "key")
    return partitions.mapInArrow(reduce_partition, "c0 string, c1 long, c2 long").toArrow()


def tiny(data, out, programs):
    return _count_words(f"{data}/note", programs)


def wordcount(data, out, programs):
    return _count_words(f"{data}/words", programs)


def sessions(data, out, programs):
    return _map_reduce(f"{data}/logs", programs.visits, programs.count_sessions)


def inverted(data, out, programs):
    return _map_reduce(f"{data}/documents", programs.mentions, programs.posting_list)


def nested(data, out, programs):
    reducer = by_hand.unpickling(programs.total_baskets)
    return _map_reduce(
        f"{data}/baskets", programs.baskets, reducer, by_hand.pickled_pairs, "binary"
    )


def minhash(data, out, programs):
    return _map_reduce(f"{data}/articles", programs.bands, programs.near_duplicates)


def rules(data, out, programs):
    paths = _spark().sparkContext.parallelize(by_hand.files_in(f"{data}/scans"), CORES)
    return paths.flatMap(partial(by_hand.violations, programs.violation)).collect()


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


def joined_on(key, large, small, data, out, hint=True):
    probe, build = (_spark().read.parquet(f"{data}/{name}") for name in (large, small))
    build = build.select(key, "segment")
    joined = probe.join(sf.broadcast(build) if hint else build, key)
    return joined.groupBy("segment").sum("cents").collect()


def ranked(data, out, cached=True):
    links = _spark().read.parquet(f"{data}/links")
    links = links.repartition(PARTITIONS, "page").cache() if cached else links
    rows = links.withColumn("rank", sf.lit(plain.FIRST_RANK))
    for _ in range(plain.ROUNDS):
        given = rows.selectExpr("target as page", "rank div links as given").groupBy("page")
        ranks = given.agg(sf.expr(f"sum(given) * 85 div 100 + {plain.LEAST_RANK}").alias("rank"))
        rows = links.join(ranks, "page")
    return ranks.toArrow()


def sort(data, out):
    _spark().read.parquet(f"{data}/records").sort("key").write.parquet(out)


spans = partial(in_shares.spans, _each_share)
requests = partial(in_shares.requests, _each_share)
centres = partial(in_shares.centres, _each_share)
skewed = partial(joined_on, "account", "payments", "accounts")
by_text = partial(joined_on, "sku", "sales", "products")
by_decimal = partial(joined_on, "code", "sales", "products")
pagerank = ranked
