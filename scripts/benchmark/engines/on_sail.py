"""Sail's distributed executor, through Spark Connect. It runs PySpark's workloads."""

import os
import pickle
from collections import Counter
from contextlib import contextmanager
from functools import partial

from pyspark.sql import SparkSession

from scripts.benchmark.engines import by_hand, in_shares
from scripts.benchmark.engines.by_hand import CORES
from scripts.benchmark.engines.on_spark import (  # noqa: F401
    duplicates,
    interlace,
    inverted,
    minhash,
    nested,
    sessions,
)
from scripts.benchmark.engines.on_spark import joined_on as _joined_on
from scripts.benchmark.engines.on_spark import ranked as _ranked


@contextmanager
def started():
    os.environ["SAIL_MODE"] = "local-cluster"
    if endpoint := os.environ.get("AWS_ENDPOINT_URL_S3"):
        region = os.environ["AWS_DEFAULT_REGION"]  # With none, it would ask AWS for the bucket's.
        os.environ.update(AWS_ENDPOINT=endpoint, AWS_ALLOW_HTTP="true", AWS_REGION=region)
    from pysail.spark import SparkConnectServer

    server = SparkConnectServer(ip="127.0.0.1")
    server.start()
    host, port = server.listening_address
    spark = SparkSession.builder.remote(f"sc://{host}:{port}").getOrCreate()
    try:
        yield
    finally:
        spark.stop()  # Or at exit it would call the stopped server for minutes.
        server.stop()


def _each_share(folder, function):
    shares = by_hand.shares_of(folder)

    def run(batches):
        import pyarrow as pa

        for batch in batches:
            for number in batch["id"].to_pylist():
                yield pa.record_batch({"result": [pickle.dumps(function(shares[number]))]})

    numbers = SparkSession.active().range(len(shares), numPartitions=CORES)
    return [pickle.loads(row.result) for row in numbers.mapInArrow(run, "result binary").collect()]


def _count_words(folder, programs):
    totals = Counter()
    for counts in _each_share(folder, partial(by_hand.words_in, programs.words)):
        totals.update(counts)
    return totals.items()


def tiny(data, out, programs):
    return _count_words(f"{data}/note", programs)


def wordcount(data, out, programs):
    return _count_words(f"{data}/words", programs)


def rules(data, out, programs):
    def check(paths):
        return [found for path in paths for found in by_hand.violations(programs.violation, path)]

    return [found for share in _each_share(f"{data}/scans", check) for found in share]


# Its own planner chooses the join, where Spark is told to broadcast.
def join(data, out):
    items, orders = (
        SparkSession.active().read.parquet(f"{data}/{n}") for n in ("lineitem", "orders")
    )
    joined = items.join(orders, items.l_orderkey == orders.o_orderkey)
    return joined.groupBy("o_orderpriority").sum("l_quantity").collect()


skewed = partial(_joined_on, "account", "payments", "accounts", hint=False)
by_text = partial(_joined_on, "sku", "sales", "products", hint=False)
by_decimal = partial(_joined_on, "code", "sales", "products", hint=False)
pagerank = partial(_ranked, cached=False)
spans = partial(in_shares.spans, _each_share)
requests = partial(in_shares.requests, _each_share)
centres = partial(in_shares.centres, _each_share)
