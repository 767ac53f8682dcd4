"""Time partitioned output, a merge beside deltalake's, and a long run of appends.

python -m scripts.lake_benchmark [partitions] [merge] [appends]
"""

import argparse
import datetime as dt
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import uuid
from contextlib import redirect_stderr
from pathlib import Path

import polars as pl

import cmr
import gridbatch_ops as gb

RUNS = 3
n = pl.col("id")


def seconds(work, *arguments, **options):
    start = time.perf_counter()
    with open(os.devnull, "w") as quiet, redirect_stderr(quiet):
        work(*arguments, **options)
    return time.perf_counter() - start


def orders(ids, seed):
    return pl.DataFrame({"id": ids}).with_columns(
        day=(n % 365)
        .cast(pl.Int32)
        .add((dt.date(2024, 1, 1) - dt.date(1970, 1, 1)).days)
        .cast(pl.Date),
        amount=n.hash(seed) % 100_000 / 100,
        customer=pl.format("customer {}", n.hash(seed + 1) % 500_000),
    )


def partitions(folder, options):
    rows = orders(range(365_000), 0)
    rows.write_parquet(folder / "year.parquet")
    table, ours, theirs = gb.read_parquet(folder / "year.parquet"), [], []
    for run in range(RUNS + 1):
        ours.append(seconds(table.write_parquet, folder / f"ours-{run}", partition_by="day"))
        theirs.append(seconds(rows.write_parquet, folder / f"polars-{run}", partition_by="day"))
    assert pl.read_parquet(folder / "ours-0").select(rows.columns).sort("id").equals(rows)
    print(
        f"365 partitions of 1,000 rows: {statistics.median(ours[1:]):.2f} s, and {ours[0]:.2f} s "
        f"as the first job. Polars: {statistics.median(theirs[1:]):.2f} s"
    )


def merge(folder, options):
    from deltalake import DeltaTable

    count = options.rows
    rows = orders(pl.int_range(count, eager=True), 0)
    rows.write_parquet(folder / "orders.parquet")
    rows.write_delta(folder / "delta")
    del rows

    def by_deltalake(changes):
        merger = DeltaTable(folder / "copy").merge(changes, "s.id = t.id", "s", "t")
        merger.when_matched_update_all().when_not_matched_insert_all().execute()

    def totals(frame):
        return (
            frame.select(pl.len(), n.sum(), (pl.col("amount") * 100).round().cast(pl.Int64).sum())
            .collect()
            .row(0)
        )

    scattered = pl.int_range(count + count // 10, eager=True).sample(count // 100, seed=1)
    for keys, ids in {
        "scattered": scattered,
        "the newest": range(count - count // 100, count),
    }.items():
        changes, times = orders(ids, 5), {"plain": [], "indexed": [], "deltalake": []}
        for _ in range(RUNS):
            shutil.rmtree(folder / "copy", ignore_errors=True)
            shutil.copytree(folder / "delta", folder / "copy")
            times["deltalake"].append(seconds(by_deltalake, changes))
            source = gb.read_parquet(folder / "orders.parquet")
            for name, table in {"plain": source, "indexed": source.distribute("id")}.items():
                seconds(table.save, name, overwrite=True)
                times[name].append(seconds(gb.table(name).merge, changes, on="id"))
                ours = pl.scan_parquet(gb.table(name).files)
                assert totals(ours) == totals(pl.scan_delta(str(folder / "copy")))
        medians = ", ".join(f"{name} {statistics.median(t):.2f} s" for name, t in times.items())
        print(f"A merge of 1% of the keys, {keys}, into {count:,} rows: {medians}", flush=True)


def appends(folder, options):
    table, times = gb.create_table("events", orders([0], 0).schema), []
    print(
        "| Appends | One append, ms | Metadata, MB | gc's peak, MB | gc, s |\n|--:|--:|--:|--:|--:|"
    )
    for number in range(1, options.appends + 1):
        times.append(seconds(table.append, orders([number], 0), token=uuid.uuid4().hex))
        if (
            number * 10 // options.appends in (1, 2, 5, 10)
            and number % (options.appends // 10) == 0
        ):
            size = sum(f.stat().st_size for f in folder.glob(".cmr/tables/events/manifests/*"))
            start = time.perf_counter()
            peak = int(
                subprocess.check_output([sys.executable, "-c", GC, folder / ".cmr"]).split()[-1]
            )
            mean = 1000 * statistics.mean(times[-options.appends // 10 :])
            took = time.perf_counter() - start
            print(
                f"| {number:,} | {mean:.1f} | {size / 1e6:.1f} | {peak / 1000:.0f} | {took:.1f} |",
                flush=True,
            )
    assert table.count() == options.appends


# A child's own figure from getrusage would be its parent's, if that is greater.
GC = """
import atexit, re, sys
from cmr.cli.main import main
atexit.register(lambda: print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]))
sys.argv[1:] = ["gc", "--workspace", sys.argv[1]]
main()
"""


def main():
    cases = {case.__name__: case for case in (partitions, merge, appends)}
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(cases))
    parser.add_argument("--rows", type=int, default=20_000_000)
    parser.add_argument("--appends", type=int, default=10_000)
    options = parser.parse_args()
    for name in options.cases or cases:
        with tempfile.TemporaryDirectory() as folder:
            cmr.configure(workspace=f"{folder}/.cmr")
            cases[name](Path(folder), options)


if __name__ == "__main__":
    main()
