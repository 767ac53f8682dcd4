"""Time each query on GridBatch and on Polars, in turn and already started, and compare answers.

    scripts/python -m scripts.tpch [--scale 3] [--runs 3] [QUERY...]

It exits with 1 if one takes more than five times as long as Polars, plus half a second.
"""

import argparse
import io
import sys
import tempfile
import time
from contextlib import redirect_stderr
from pathlib import Path
from statistics import median

import polars as pl

import cmr
import gridbatch_ops as gb
from scripts.tpch import data
from scripts.tpch.queries import QUERIES


def timed(query, read, folder, scale):
    started = time.perf_counter()
    with redirect_stderr(io.StringIO()):
        rows = query(data.tables(read, folder, scale)).collect()
    return time.perf_counter() - started, rows


def main(options):
    folder = Path(tempfile.gettempdir(), f"cmr-tpch-{options.scale:g}")
    data.generate(folder, options.scale)
    timed(QUERIES[2], gb.read_parquet, folder, options.scale)
    print("| Query | GridBatch | Polars | Allowed |\n|--:|--:|--:|--:|")
    totals, late = [0, 0], []
    for number in options.queries or QUERIES:
        runs = []
        for _ in range(options.runs):
            (ours, found), (theirs, expected) = (
                timed(QUERIES[number], read, folder, options.scale)
                for read in (gb.read_parquet, pl.scan_parquet)
            )
            data.assert_same(found, expected)
            runs.append((ours, theirs))
        ours, theirs = map(median, zip(*runs, strict=True))
        totals, allowed = [totals[0] + ours, totals[1] + theirs], 5 * theirs + 0.5
        late += [number] * (ours > allowed)
        print(f"| {number} | {ours:.2f} | {theirs:.2f} | {allowed:.2f} |", flush=True)
        if options.explain:
            print(cmr.last_job().explain())
    print(f"| All | {totals[0]:.1f} | {totals[1]:.1f} | |\nOver the limit: {late or 'none'}")
    return bool(late)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Time TPC-H beside Polars.")
    parser.add_argument("queries", type=int, nargs="*", metavar="QUERY")
    parser.add_argument("--scale", type=float, default=3)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--explain", action="store_true", help="print what each job did")
    with tempfile.TemporaryDirectory() as workspace:
        cmr.configure(workspace=workspace)
        sys.exit(main(parser.parse_args()))
