"""The four analyses of the GridBatch paper, on what generate.py made: python analyse.py FOLDER"""

import json
import sys

import polars as pl

import gridbatch_ops as gb


def load(folder):
    """Partition once. Nothing that goes by barcode ever moves these rows again."""
    gb.read_parquet(f"{folder}/scans").distribute("barcode").save("scans", overwrite=True)


def duplicates():
    counts = gb.table("scans").group_by("barcode").agg(pl.len())
    return counts.filter(pl.col("len") > 1)


def audit(sources):
    source = pl.col("barcode").str.head(3).cast(pl.Int64)
    wanted = gb.from_frame(pl.DataFrame({"source": sources}))
    return gb.table("scans").with_columns(source=source).join(wanted, on="source")


def interlaced(folder):
    """Containers whose scans come in more than one run. It needs the order of the files."""

    def run_starts(before, after):
        return after.filter(after["container"] != before["container"])

    containers = gb.read_parquet(f"{folder}/scans").select("container")
    # No change of container marks the very first run, so it is added.
    runs = containers.head(1).union(containers.neighbor(2, run_starts, batch=True))
    return runs.group_by("container").agg(pl.len()).filter(pl.col("len") > 1)


def violations(folder):
    def check(scan, rule):
        if scan["destination"] == rule["destination"] and scan["grams"] > rule["max_grams"]:
            return {"barcode": scan["barcode"], "rule": rule["rule"]}
        return None

    scans = gb.table("scans").select("barcode", "destination", "grams")
    return scans.cartesian(gb.read_parquet(f"{folder}/rules.parquet"), check)


if __name__ == "__main__":
    folder = sys.argv[1]
    load(folder)
    found = {
        "duplicates": sorted(duplicates().collect()["barcode"]),
        "audited": audit([7, 42]).count(),
        "interlaced": sorted(interlaced(folder).collect()["container"]),
        "violations": sorted(violations(folder).collect()["barcode"]),
    }
    print(json.dumps(found))
