"""A nightly job: merge the new files of orders into a table, and replace a week of a report.

    python examples/nightly.py LANDING_FOLDER REPORT_FOLDER 2024-01-31

It may be killed at any point, and run again. Each file is loaded once.
"""

import datetime as dt
import sys

import polars as pl

import gridbatch_ops as gb

SCHEMA = {
    "order": pl.Int64,
    "day": pl.Date,
    "country": pl.String,
    "amount": pl.Decimal(12, 2),
    "updated": pl.Datetime("us"),
}


def main(landing, report, day):
    orders = gb.create_table("orders", SCHEMA, by="order", exist_ok=True)

    new = gb.read_csv(landing, schema=SCHEMA, bookmark="orders")
    latest = new.sort("updated").unique("order", keep="last")
    # A file that comes late must not undo a later change.
    known = orders.select("order", known="updated")
    newer = latest.join(known, on="order", how="left").filter(
        pl.col("known").is_null() | (pl.col("updated") > pl.col("known"))
    )
    orders.merge(newer.drop("known"), on="order")

    # A late file may change an earlier day.
    sold = orders.filter(pl.col("day") >= dt.date.fromisoformat(day) - dt.timedelta(days=7))
    sales = sold.group_by("day", "country").agg(pl.len(), pl.col("amount").sum()).sort("country")
    sales.write_parquet(report, partition_by="day", overwrite="partitions")
    print(orders)


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    main(*sys.argv[1:])
