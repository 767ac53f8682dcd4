"""The GridBatch paper's two experiments: python -m scripts.gridbatch_benchmark [SCANS]

First, duplicates on an indexed table against plain MapReduce. Second, appends by many writers.
"""

import multiprocessing
import statistics
import sys
import tempfile
import time

import polars as pl

import cmr
import gridbatch_ops as gb
from examples.logistics import analyse, duplicates_by_mapreduce, generate

RUNS = 3
APPEND_ROWS = 20_000
APPENDS = 240


def timed(action):
    seconds = []
    for _ in range(RUNS):
        started = time.perf_counter()
        result = action()
        seconds.append(time.perf_counter() - started)
    return result, statistics.median(seconds), cmr.last_job().metrics["shuffle_bytes"]


def compare_duplicates(folder):
    def repeated(a, b):
        return b.filter(a["barcode"] == b["barcode"])

    analyse.load(folder)
    ordered = gb.table("scans").select("barcode").sort("barcode", within_chunks=True)
    ways = {
        "MapReduce": duplicates_by_mapreduce.duplicates(folder).collect,
        "indexed, group_by": lambda: analyse.duplicates().collect()["barcode"],
        "indexed, sort and neighbor": lambda: ordered.neighbor(2, repeated, batch=True).collect()[
            "barcode"
        ],
    }
    results = {name: timed(action) for name, action in ways.items()}
    expected, slowest, _ = results["MapReduce"]
    print("| Duplicates by | Seconds | Times faster | Bytes shuffled |\n|---|---|---|---|")
    for name, (found, seconds, shuffled) in results.items():
        assert sorted(found) == sorted(expected)
        print(f"| {name} | {seconds:.2f} | {slowest / seconds:.1f} | {shuffled:,} |")


def write(folder, name, appends, ready):
    cmr.configure(workspace=f"{folder}/workspace")
    rows, table = some_scans(folder), gb.table(name)
    ready.wait()
    for _ in range(appends):
        table.append(rows)
    ready.wait()


def some_scans(folder):
    return pl.scan_parquet(f"{folder}/scans").head(APPEND_ROWS).collect()


def measure_appends(folder):
    processes = multiprocessing.get_context("spawn")
    print("\n| Writers | Appends a second | Rows a second |\n|---|---|---|")
    for count in (1, 2, 4, 8):
        name, ready = f"appended-{count}", processes.Barrier(count + 1, timeout=300)
        gb.create_table(name, some_scans(folder).schema, by="barcode", chunks=8)
        arguments = (folder, name, APPENDS // count, ready)
        writers = [processes.Process(target=write, args=arguments) for _ in range(count)]
        for writer in writers:
            writer.start()
        ready.wait()
        started = time.perf_counter()
        ready.wait()
        rate = APPENDS / (time.perf_counter() - started)
        for writer in writers:
            writer.join()
        assert gb.table(name).count() == APPENDS * APPEND_ROWS
        print(f"| {count} | {rate:.0f} | {rate * APPEND_ROWS:,.0f} |")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        cmr.configure(workspace=f"{scratch}/workspace")
        generate.generate(scratch, int(sys.argv[1]) if len(sys.argv) > 1 else 8_000_000)
        compare_duplicates(scratch)
        measure_appends(scratch)
