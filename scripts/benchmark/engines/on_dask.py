"""Dask on a local cluster of one process a core."""

from collections import Counter
from contextlib import contextmanager

import dask
from distributed import Client, LocalCluster, get_client

from scripts.benchmark import programs
from scripts.benchmark.engines import by_hand
from scripts.benchmark.engines.by_hand import CORES, PARTITIONS


@contextmanager
def started():
    # Even with no dashboard, the scheduler serves HTTP, by default on every interface.
    scheduler = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    cluster = LocalCluster(
        n_workers=CORES,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs=scheduler,
    )
    with cluster, Client(cluster):
        yield


def _each(paths, function):
    client = get_client()
    return client.gather(client.map(function, paths, pure=False))


def _count_words(folder):
    def count(paths):
        lines = (line for path in paths for line in by_hand.lines_of(path))
        return by_hand.summed(lines, programs.words)

    paths, totals = by_hand.files_in(folder), Counter()
    for counts in _each([tuple(paths[core::CORES]) for core in range(CORES)], count):
        totals.update(counts)
    return totals.items()


def _map_reduce(folder, mapper, reducer, gather=by_hand.flat_pairs, value_type="int64"):
    import dask.dataframe as dd
    import pandas as pd
    import pyarrow as pa

    def map_file(path):
        return pa.table(gather(by_hand.lines_of(path), mapper)).to_pandas()

    def reduce_partition(frame):
        return by_hand.reduced(pa.Table.from_pandas(frame, preserve_index=False), reducer)

    meta = pd.DataFrame({"key": pd.Series(dtype="str"), "value": pd.Series(dtype=value_type)})
    with dask.config.set({"dataframe.convert-string": False}):
        pairs = dd.from_map(map_file, by_hand.files_in(folder), meta=meta)
        partitions = pairs.shuffle("key", ignore_index=True, shuffle_method="tasks").to_delayed()
        parts = dask.compute(*map(dask.delayed(reduce_partition), partitions))
    return [record for part in parts for record in part]


def _read(folder, *columns):
    import dask.dataframe as dd

    return dd.read_parquet(folder, columns=list(columns) or None)


def _read_arrow(path, columns):
    import pyarrow.parquet as pq

    return pq.read_table(path, columns=columns)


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
    return _map_reduce(f"{data}/baskets", programs.baskets, reducer, by_hand.pickled_pairs, object)


def rules(data, out):
    def check(path):
        return by_hand.violations(_read_arrow(path, programs.RULE_COLUMNS))

    return [found for part in _each(by_hand.files_in(f"{data}/scans"), check) for found in part]


def duplicates(data, out):
    def repeated(frame):
        counts = frame["barcode"].value_counts(sort=False)
        return counts[counts > 1].reset_index()

    scans = _read(f"{data}/scans", "barcode").shuffle("barcode", ignore_index=True)
    return scans.map_partitions(repeated).compute()


def distribute(data, out):
    scans = _read(f"{data}/scans").shuffle("barcode", npartitions=PARTITIONS, ignore_index=True)
    scans.to_parquet(out, write_index=False)


def indexed(data, out):
    def repeated(chunk):
        return by_hand.repeated_barcodes(_read_arrow(chunk, ["barcode"])).to_pylist()

    return [row.values() for part in _each(by_hand.files_in(out), repeated) for row in part]


def interlace(data, out):
    positions = _read(f"{data}/scans", "container", "position").groupby("container")["position"]
    spans = positions.agg(["min", "max", "count"])
    return spans[spans["max"] - spans["min"] >= spans["count"]].compute().reset_index()


def join(data, out):
    items = _read(f"{data}/lineitem", "l_orderkey", "l_quantity")
    orders = _read(f"{data}/orders", "o_orderkey", "o_orderpriority")
    joined = items.merge(orders, left_on="l_orderkey", right_on="o_orderkey")
    return joined.groupby("o_orderpriority")["l_quantity"].sum().compute().reset_index()


def skewed(data, out):
    joined = _read(f"{data}/payments").merge(_read(f"{data}/accounts"), on="account")
    return joined.groupby("segment")["cents"].sum().compute().reset_index()


def sort(data, out):
    _read(f"{data}/records").sort_values("key").to_parquet(out, write_index=False)
