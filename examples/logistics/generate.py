"""Make a parcel network's scans, with faults planted in them: python generate.py FOLDER [SCANS]

FOLDER gets scans/*.parquet, rules.parquet, and planted.json with what the analyses should find.
"""

import json
import random
import sys
from pathlib import Path

import polars as pl

SOURCES = 500
AUDITED_SOURCES = (7, 42)
ITEMS_PER_CONTAINER = 40
FAULTS_OF_EACH_KIND = 20
SCANS_PER_FILE = 500_000
HEAVIEST_GRAMS = 9000
RULES = [
    {"rule": f"route {lane} takes {limit} g at most", "destination": lane, "max_grams": limit}
    for lane, limit in zip(range(10), range(10_000, 20_000, 1000), strict=True)
]


def barcode_of(item):
    """Its first three digits are its source."""
    serial = item * 2_654_435_761 % 10**17  # The factor is prime, so no two items share a serial.
    return pl.format(
        "{}{}", (item % SOURCES).cast(pl.String).str.zfill(3), serial.cast(pl.String).str.zfill(17)
    )


def scans_between(start, stop, faults):
    position = pl.col("position")
    item = position.replace(faults["copies"])
    scrambled = position * 7919 % 10_007
    return pl.select(position=pl.int_range(start, stop)).with_columns(
        barcode=barcode_of(item),
        container=position.replace(faults["swaps"]) // ITEMS_PER_CONTAINER,
        destination=position.replace_strict(faults["lanes"], default=scrambled % 100),
        grams=position.replace_strict(faults["grams"], default=scrambled % HEAVIEST_GRAMS),
        scanned_at=pl.datetime(2024, 1, 1) + pl.duration(milliseconds=position * 250),
        address=pl.format(
            "{} Depot Road, Unit {}, Industrial Estate {}", scrambled, position % 97, item
        ).str.pad_end(110, "."),
    )


def plant(count):
    """Each fault gets a container, and the one after it, to itself."""
    pairs = range(0, count - 2 * ITEMS_PER_CONTAINER + 1, 2 * ITEMS_PER_CONTAINER)
    starts = iter(random.Random(1).sample(pairs, 4 * FAULTS_OF_EACH_KIND))
    faults = {"copies": {}, "swaps": {}, "lanes": {}, "grams": {}}
    for number in range(FAULTS_OF_EACH_KIND):
        faults["copies"][next(starts)] = next(starts)
        # The last item of one container is scanned after the first of the next: A, B, A, B.
        last = next(starts) + ITEMS_PER_CONTAINER - 1
        faults["swaps"] |= {last: last + 1, last + 1: last}
        heavy, rule = next(starts), RULES[number % len(RULES)]
        faults["lanes"][heavy], faults["grams"][heavy] = rule["destination"], rule["max_grams"] + 1
    return faults


def generate(folder, count):
    faults = plant(count)
    Path(folder, "scans").mkdir(parents=True, exist_ok=True)
    for old in Path(folder, "scans").glob("scans-*.parquet"):
        old.unlink()
    per_file = min(SCANS_PER_FILE, count // 4 + 1)
    for start in range(0, count, per_file):
        scans = scans_between(start, min(start + per_file, count), faults)
        scans.write_parquet(Path(folder, "scans", f"scans-{start:012}.parquet"))
    pl.DataFrame(RULES).write_parquet(Path(folder, "rules.parquet"))

    def barcodes(items):
        return sorted(pl.select(barcode_of(pl.lit(pl.Series(list(items))))).to_series())

    audited = (faults["copies"].get(n, n) % SOURCES in AUDITED_SOURCES for n in range(count))
    planted = {
        "duplicates": barcodes(faults["copies"].values()),
        "audited": sum(audited),
        "interlaced": sorted(position // ITEMS_PER_CONTAINER for position in faults["swaps"]),
        "violations": barcodes(faults["grams"]),
    }
    Path(folder, "planted.json").write_text(json.dumps(planted))


if __name__ == "__main__":
    generate(sys.argv[1], int(sys.argv[2]) if len(sys.argv) > 2 else 100_000)
