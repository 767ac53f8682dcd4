"""Duplicate barcodes as plain MapReduce, to compare: python duplicates_by_mapreduce.py FOLDER

Every barcode is shuffled on every run, which is what an indexed table avoids.
"""

import json
import sys

import gridbatch_ops as gb


def barcode(scan):
    yield scan["barcode"], 1


def repeated(barcode, ones):
    if sum(ones) > 1:
        yield barcode


def duplicates(folder):
    scans = gb.read_parquet(f"{folder}/scans").select("barcode").to_dataset()
    return scans.map_reduce(barcode, repeated)


if __name__ == "__main__":
    print(json.dumps(sorted(duplicates(sys.argv[1]).collect())))
