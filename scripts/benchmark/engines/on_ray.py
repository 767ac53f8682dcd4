"""Ray Data on a local Ray node."""

import pickle
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from uuid import uuid4

import pyarrow as pa
import pyarrow.parquet as pq
import ray
import ray.data
from ray.data.aggregate import Count, Max, Min, Sum
from ray.data.expressions import col

from scripts.benchmark.engines import by_hand, in_shares
from scripts.benchmark.engines.by_hand import CORES, PARTITIONS


@contextmanager
def started():
    with ray.init(address="local", num_cpus=CORES, include_dashboard=False):
        context = ray.data.DataContext.get_current()
        context.enable_progress_bars = False
        context.default_hash_shuffle_parallelism = PARTITIONS
        yield


def _collect(dataset):
    return pa.concat_tables(block for block in ray.get(dataset.to_arrow_refs()) if len(block))


def _each_block(dataset, function):
    return dataset.map_batches(function, batch_size=None, batch_format="pyarrow")


def _each_file(folder, function):
    paths = by_hand.files_in(folder)
    numbers = ray.data.range(len(paths), override_num_blocks=len(paths))
    return _each_block(numbers, lambda block: function(paths[block["id"][0].as_py()]))


def _each_share(folder, function):
    shares = by_hand.shares_of(folder)

    def run(block):
        return pa.table({"result": [pickle.dumps(function(shares[block["id"][0].as_py()]))]})

    results = _collect(_each_block(ray.data.range(CORES, override_num_blocks=CORES), run))
    return list(map(pickle.loads, results["result"].to_pylist()))


def _read(folder, *columns):
    """Several times faster than `ray.data.read_parquet` on inputs of this size."""
    return _each_file(folder, lambda path: by_hand.read_table(path, list(columns) or None))


def _count_words(folder, programs):
    def count(path):
        totals = by_hand.summed(by_hand.lines_of(path), programs.words)
        return pa.table({"word": list(totals), "n": list(totals.values())})

    return _collect(_each_file(folder, count)).group_by("word").aggregate([("n", "sum")])


def _map_reduce(folder, mapper, reducer, gather=by_hand.flat_pairs):
    def reduce_partition(table):
        return by_hand.as_table(by_hand.reduced(table, reducer))

    pairs = _each_file(folder, lambda path: pa.table(gather(by_hand.lines_of(path), mapper)))
    return _collect(_each_block(pairs.repartition(PARTITIONS, keys=["key"]), reduce_partition))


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
    return _map_reduce(f"{data}/baskets", programs.baskets, reducer, by_hand.pickled_pairs)


def minhash(data, out, programs):
    return _map_reduce(f"{data}/articles", programs.bands, programs.near_duplicates)


def rules(data, out, programs):
    def check(path):
        return pa.table(by_hand.as_columns(by_hand.violations(programs.violation, path)))

    return _collect(_each_file(f"{data}/scans", check))


def duplicates(data, out):
    scans = _read(f"{data}/scans", "barcode").repartition(PARTITIONS, keys=["barcode"])
    return _collect(_each_block(scans, by_hand.repeated_barcodes))


def distribute(data, out):
    def numbered(table):
        return table.append_column("chunk", [by_hand.chunk_numbers(table["barcode"])])

    _each_block(_read(f"{data}/scans"), numbered).write_parquet(out, partition_cols=["chunk"])


def indexed(data, out):
    return _collect(_each_file(out, by_hand.repeated_in_chunk))


def interlace(data, out):
    containers = _read(f"{data}/scans", "container", "position").groupby("container")
    spans = containers.aggregate(Min("position"), Max("position"), Count())
    return _collect(
        spans.filter(expr=col("max(position)") - col("min(position)") >= col("count()"))
    )


def join(data, out):
    items = _read(f"{data}/lineitem", "l_orderkey", "l_quantity")
    orders = _read(f"{data}/orders", "o_orderkey", "o_orderpriority")
    joined = items.join(orders, "inner", PARTITIONS, on=("l_orderkey",), right_on=("o_orderkey",))
    return _collect(joined.groupby("o_orderpriority").aggregate(Sum("l_quantity")))


def skewed(data, out):
    accounts = ray.put(_collect(_read(f"{data}/accounts")))

    def joined(payments):
        return payments.join(ray.get(accounts), "account", join_type="inner")

    payments = _each_block(_read(f"{data}/payments"), joined)
    return _collect(payments.groupby("segment").aggregate(Sum("cents")))


def sort(data, out):
    """`write_parquet` uses threads that reorder a block's rows."""

    def write(block):
        pq.write_table(block, Path(out, f"{uuid4()}.parquet"))
        return {"rows": [len(block)]}

    Path(out).mkdir(parents=True, exist_ok=True)
    _each_block(_read(f"{data}/records").sort("key"), write).materialize()


spans = partial(in_shares.spans, _each_share)
requests = partial(in_shares.requests, _each_share)
centres = partial(in_shares.centres, _each_share)
by_text = partial(in_shares.by_text, _each_share)
by_decimal = partial(in_shares.by_decimal, _each_share)
pagerank = partial(in_shares.pagerank, _each_share)
