"""TPC-H queries 1, 3 and 12 on GridBatch, checked against DuckDB: python scripts/tpch.py [SCALE]"""

import datetime as dt
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import duckdb
import polars as pl
from polars.testing import assert_frame_equal

import cmr
import gridbatch_ops as gb

c = pl.col
# A product of decimals keeps the larger scale in Polars, and SQL adds the two. So widen first.
PRICE = c("l_extendedprice").cast(pl.Decimal(38, 6)) * (1 - c("l_discount"))


def query_1(table):
    shipped = table("lineitem").filter(c("l_shipdate") <= dt.date(1998, 9, 2))
    totals = shipped.group_by("l_returnflag", "l_linestatus").agg(
        sum_qty=c("l_quantity").sum(),
        sum_base_price=c("l_extendedprice").sum(),
        sum_disc_price=PRICE.sum(),
        sum_charge=(PRICE * (1 + c("l_tax"))).sum(),
        avg_qty=c("l_quantity").mean(),
        avg_price=c("l_extendedprice").mean(),
        avg_disc=c("l_discount").mean(),
        count_order=pl.len(),
    )
    return totals.sort(["l_returnflag", "l_linestatus"])


def query_3(table):
    day = dt.date(1995, 3, 15)
    customers = table("customer").filter(c_mktsegment="BUILDING")
    orders = table("orders").filter(c("o_orderdate") < day)
    orders = orders.join(customers, left_on="o_custkey", right_on="c_custkey")
    items = table("lineitem").filter(c("l_shipdate") > day)
    items = items.join(orders, left_on="l_orderkey", right_on="o_orderkey")
    totals = items.group_by("l_orderkey", "o_orderdate", "o_shippriority").agg(revenue=PRICE.sum())
    return totals.sort(["revenue", "o_orderdate"], descending=[True, False]).head(10)


def query_12(table):
    late = table("lineitem").filter(
        c("l_shipmode").is_in(["MAIL", "SHIP"]),
        c("l_commitdate") < c("l_receiptdate"),
        c("l_shipdate") < c("l_commitdate"),
        c("l_receiptdate").is_between(dt.date(1994, 1, 1), dt.date(1995, 1, 1), closed="left"),
    )
    urgent = c("o_orderpriority").is_in(["1-URGENT", "2-HIGH"])
    joined = table("orders").join(late, left_on="o_orderkey", right_on="l_orderkey")
    counts = joined.group_by("l_shipmode").agg(high=urgent.sum(), low=(~urgent).sum())
    return counts.sort("l_shipmode")


SQL = {
    query_1: """
        select l_returnflag, l_linestatus, sum(l_quantity), sum(l_extendedprice),
            sum(l_extendedprice * (1 - l_discount)),
            sum(l_extendedprice * (1 - l_discount) * (1 + l_tax)),
            avg(l_quantity), avg(l_extendedprice), avg(l_discount), count(*)
        from lineitem where l_shipdate <= date '1998-09-02' group by all order by 1, 2""",
    query_3: """
        select l_orderkey, o_orderdate, o_shippriority, sum(l_extendedprice * (1 - l_discount))
        from customer join orders on c_custkey = o_custkey join lineitem on l_orderkey = o_orderkey
        where c_mktsegment = 'BUILDING'
            and o_orderdate < date '1995-03-15' and l_shipdate > date '1995-03-15'
        group by all order by 4 desc, 2 limit 10""",
    query_12: """
        select l_shipmode, count_if(o_orderpriority in ('1-URGENT', '2-HIGH')),
            count_if(o_orderpriority not in ('1-URGENT', '2-HIGH'))
        from orders join lineitem on o_orderkey = l_orderkey
        where l_shipmode in ('MAIL', 'SHIP') and l_commitdate < l_receiptdate
            and l_shipdate < l_commitdate and year(l_receiptdate) = 1994
        group by all order by 1""",
}
TABLES = ("customer", "orders", "lineitem")


def main(folder, scale):
    generator = [Path(sys.executable).with_name("uv"), "tool", "run", "--quiet", "tpchgen-cli"]
    options = ["--scale-factor", scale, "--tables", ",".join(TABLES), "--output-dir", folder]
    subprocess.run([*generator, "parquet", *options], check=True)
    cmr.configure(workspace=f"{folder}/workspace")
    for name in TABLES:
        duckdb.read_parquet(f"{folder}/{name}.parquet").create_view(name)
    for query, sql in SQL.items():
        started = time.perf_counter()
        found = query(lambda name: gb.read_parquet(f"{folder}/{name}.parquet")).collect()
        seconds = time.perf_counter() - started
        expected = pl.DataFrame(duckdb.sql(sql).fetchall(), found.schema, orient="row")
        # Decimals and counts must be equal. Only the averages are floats.
        assert_frame_equal(found, expected, rel_tol=1e-12, abs_tol=0)
        print(f"{query.__name__}: {found.height} rows equal DuckDB's, in {seconds:.1f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(scratch, sys.argv[1] if len(sys.argv) > 1 else "1")
