"""TPC-H's tables, with decimals as floats, each in up to four Parquet files."""

import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import polars as pl
from polars.testing import assert_frame_equal

TABLES = ("customer", "lineitem", "nation", "orders", "part", "partsupp", "region", "supplier")


def generate(folder, scale):
    if Path(folder, "done").exists():
        return
    with tempfile.TemporaryDirectory() as raw:
        generator = Path(sys.executable).with_name("tpchgen-cli")
        options = ["--scale-factor", str(scale), "--output-dir", raw]
        subprocess.run([generator, "parquet", *options], check=True, capture_output=True)
        for name in TABLES:
            rows = pl.scan_parquet(f"{raw}/{name}.parquet").cast(
                {pl.selectors.decimal(): pl.Float64}
            )
            step = max(-(-(count := rows.select(pl.len()).collect().item()) // 4), 100)
            for start in range(0, count, step):
                rows.slice(start, step).sink_parquet(
                    f"{folder}/{name}/{start:09}.parquet", mkdir=True
                )
    Path(folder, "done").touch()


def tables(read, folder, scale):
    return SimpleNamespace(scale=scale, **{name: read(f"{folder}/{name}/") for name in TABLES})


def assert_same(found, expected):
    """Counts are wider here than in Polars, and sums of floats differ in their last digits."""
    assert_frame_equal(found, expected, check_dtypes=False, rel_tol=1e-9)
