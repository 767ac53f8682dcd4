"""Each query joins first and filters afterwards, in one text for a `Table` and a `LazyFrame`.

The queries and their parameters are those of the TPC-H specification's validation run.
"""

from datetime import date

import polars as pl

c = pl.col
PRICE = c("l_extendedprice") * (1 - c("l_discount"))


def join(left, right, left_on, right_on, how="inner"):
    return left.join(right, left_on=left_on, right_on=right_on, how=how)


def within(column, start, stop):
    return c(column).is_between(start, stop, closed="left")


def q1(t):
    shipped = t.lineitem.filter(c("l_shipdate") <= date(1998, 9, 2))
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


def q2(t):
    rows = join(t.part, t.partsupp, "p_partkey", "ps_partkey")
    rows = join(rows, t.supplier, "ps_suppkey", "s_suppkey")
    rows = join(rows, t.nation, "s_nationkey", "n_nationkey")
    rows = join(rows, t.region, "n_regionkey", "r_regionkey")
    rows = rows.filter(c("p_size") == 15, c("p_type").str.ends_with("BRASS"), r_name="EUROPE")
    best = rows.filter(c("ps_supplycost") == c("ps_supplycost").min().over("p_partkey"))
    shown = ["s_acctbal", "s_name", "n_name", "p_partkey", "p_mfgr", "s_address", "s_phone"]
    by = ["s_acctbal", "n_name", "s_name", "p_partkey"]
    return (
        best.select(*shown, "s_comment").sort(by, descending=[True, False, False, False]).head(100)
    )


def q3(t):
    rows = join(t.customer, t.orders, "c_custkey", "o_custkey")
    rows = join(rows, t.lineitem, "o_orderkey", "l_orderkey")
    day = date(1995, 3, 15)
    rows = rows.filter(c("o_orderdate") < day, c("l_shipdate") > day, c_mktsegment="BUILDING")
    totals = rows.group_by("o_orderkey", "o_orderdate", "o_shippriority").agg(revenue=PRICE.sum())
    return totals.sort(["revenue", "o_orderdate"], descending=[True, False]).head(10)


def q4(t):
    late = t.lineitem.filter(c("l_commitdate") < c("l_receiptdate"))
    rows = join(t.orders, late, "o_orderkey", "l_orderkey", "semi")
    rows = rows.filter(within("o_orderdate", date(1993, 7, 1), date(1993, 10, 1)))
    return rows.group_by("o_orderpriority").agg(order_count=pl.len()).sort("o_orderpriority")


def q5(t):
    rows = join(t.region, t.nation, "r_regionkey", "n_regionkey")
    rows = join(rows, t.customer, "n_nationkey", "c_nationkey")
    rows = join(rows, t.orders, "c_custkey", "o_custkey")
    rows = join(rows, t.lineitem, "o_orderkey", "l_orderkey")
    rows = join(rows, t.supplier, ["l_suppkey", "n_nationkey"], ["s_suppkey", "s_nationkey"])
    rows = rows.filter(within("o_orderdate", date(1994, 1, 1), date(1995, 1, 1)), r_name="ASIA")
    return rows.group_by("n_name").agg(revenue=PRICE.sum()).sort("revenue", descending=True)


def q6(t):
    rows = t.lineitem.filter(
        within("l_shipdate", date(1994, 1, 1), date(1995, 1, 1)),
        c("l_discount").is_between(0.05, 0.07),
        c("l_quantity") < 24,
    )
    return rows.select(revenue=(c("l_extendedprice") * c("l_discount")).sum())


def q7(t):
    rows = join(t.customer, t.nation, "c_nationkey", "n_nationkey").rename({"n_name": "buyer"})
    rows = join(rows, t.orders, "c_custkey", "o_custkey")
    rows = join(rows, t.lineitem, "o_orderkey", "l_orderkey")
    rows = join(rows, t.supplier, "l_suppkey", "s_suppkey")
    rows = join(rows, t.nation, "s_nationkey", "n_nationkey").rename({"n_name": "seller"})
    one_way = (c("seller") == "FRANCE") & (c("buyer") == "GERMANY")
    other_way = (c("seller") == "GERMANY") & (c("buyer") == "FRANCE")
    rows = rows.with_columns(year=c("l_shipdate").dt.year(), volume=PRICE)
    rows = rows.filter(one_way | other_way, c("year").is_between(1995, 1996))
    by = ["seller", "buyer", "year"]
    return rows.group_by(by).agg(revenue=c("volume").sum()).sort(by)


def q8(t):
    rows = join(t.part, t.lineitem, "p_partkey", "l_partkey")
    rows = join(rows, t.supplier, "l_suppkey", "s_suppkey")
    rows = join(rows, t.orders, "l_orderkey", "o_orderkey")
    rows = join(rows, t.customer, "o_custkey", "c_custkey")
    rows = join(rows, t.nation.select("n_nationkey", "n_regionkey"), "c_nationkey", "n_nationkey")
    rows = join(rows, t.region, "n_regionkey", "r_regionkey")
    rows = join(rows, t.nation.select("n_nationkey", "n_name"), "s_nationkey", "n_nationkey")
    rows = rows.filter(
        c("o_orderdate").is_between(date(1995, 1, 1), date(1996, 12, 31)),
        r_name="AMERICA",
        p_type="ECONOMY ANODIZED STEEL",
    )
    brazil = pl.when(c("n_name") == "BRAZIL").then(PRICE).otherwise(0)
    years = rows.group_by(year=c("o_orderdate").dt.year())
    return years.agg(mkt_share=brazil.sum() / PRICE.sum()).sort("year")


def q9(t):
    rows = join(t.part, t.partsupp, "p_partkey", "ps_partkey")
    rows = join(rows, t.supplier, "ps_suppkey", "s_suppkey")
    rows = join(rows, t.lineitem, ["p_partkey", "ps_suppkey"], ["l_partkey", "l_suppkey"])
    rows = join(rows, t.orders, "l_orderkey", "o_orderkey")
    rows = join(rows, t.nation, "s_nationkey", "n_nationkey")
    rows = rows.filter(c("p_name").str.contains("green")).select(
        nation="n_name",
        year=c("o_orderdate").dt.year(),
        amount=PRICE - c("ps_supplycost") * c("l_quantity"),
    )
    profits = rows.group_by("nation", "year").agg(sum_profit=c("amount").sum())
    return profits.sort(["nation", "year"], descending=[False, True])


def q10(t):
    rows = join(t.customer, t.orders, "c_custkey", "o_custkey")
    rows = join(rows, t.lineitem, "o_orderkey", "l_orderkey")
    rows = join(rows, t.nation, "c_nationkey", "n_nationkey")
    rows = rows.filter(within("o_orderdate", date(1993, 10, 1), date(1994, 1, 1)), l_returnflag="R")
    keys = ["c_custkey", "c_name", "c_acctbal", "c_phone", "n_name", "c_address", "c_comment"]
    return rows.group_by(keys).agg(revenue=PRICE.sum()).sort("revenue", descending=True).head(20)


def q11(t):
    rows = join(t.partsupp, t.supplier, "ps_suppkey", "s_suppkey")
    rows = join(rows, t.nation, "s_nationkey", "n_nationkey").filter(n_name="GERMANY")
    value = (c("ps_supplycost") * c("ps_availqty")).sum()
    parts = rows.group_by("ps_partkey").agg(value=value)
    least = rows.select(least=value * 0.0001 / t.scale)
    large = parts.join(least, how="cross").filter(c("value") > c("least"))
    return large.drop("least").sort(["value", "ps_partkey"], descending=[True, False])


def q12(t):
    rows = join(t.orders, t.lineitem, "o_orderkey", "l_orderkey").filter(
        c("l_shipmode").is_in(["MAIL", "SHIP"]),
        c("l_commitdate") < c("l_receiptdate"),
        c("l_shipdate") < c("l_commitdate"),
        within("l_receiptdate", date(1994, 1, 1), date(1995, 1, 1)),
    )
    urgent = c("o_orderpriority").is_in(["1-URGENT", "2-HIGH"])
    return (
        rows.group_by("l_shipmode").agg(high=urgent.sum(), low=(~urgent).sum()).sort("l_shipmode")
    )


def q13(t):
    orders = t.orders.filter(~c("o_comment").str.contains("special.*requests"))
    rows = join(t.customer, orders, "c_custkey", "o_custkey", "left")
    counts = rows.group_by("c_custkey").agg(c_count=c("o_orderkey").count())
    spread = counts.group_by("c_count").agg(custdist=pl.len())
    return spread.sort(["custdist", "c_count"], descending=True)


def q14(t):
    rows = join(t.lineitem, t.part, "l_partkey", "p_partkey")
    rows = rows.filter(within("l_shipdate", date(1995, 9, 1), date(1995, 10, 1)))
    promoted = pl.when(c("p_type").str.starts_with("PROMO")).then(PRICE).otherwise(0)
    return rows.select(promo_revenue=100 * promoted.sum() / PRICE.sum())


def q15(t):
    shipped = t.lineitem.filter(within("l_shipdate", date(1996, 1, 1), date(1996, 4, 1)))
    revenue = shipped.group_by("l_suppkey").agg(revenue=PRICE.sum().round(2))
    best = revenue.filter(c("revenue") == c("revenue").max())
    rows = join(t.supplier, best, "s_suppkey", "l_suppkey")
    return rows.select("s_suppkey", "s_name", "s_address", "s_phone", "revenue").sort("s_suppkey")


def q16(t):
    blamed = t.supplier.filter(c("s_comment").str.contains("Customer.*Complaints"))
    rows = join(t.part, t.partsupp, "p_partkey", "ps_partkey")
    rows = join(rows, blamed, "ps_suppkey", "s_suppkey", "anti").filter(
        c("p_brand") != "Brand#45",
        ~c("p_type").str.starts_with("MEDIUM POLISHED"),
        c("p_size").is_in([49, 14, 23, 45, 19, 3, 36, 9]),
    )
    keys = ["p_brand", "p_type", "p_size"]
    counts = rows.group_by(keys).agg(supplier_cnt=c("ps_suppkey").n_unique())
    return counts.sort(["supplier_cnt", *keys], descending=[True, False, False, False])


def q17(t):
    rows = join(t.part, t.lineitem, "p_partkey", "l_partkey")
    rows = rows.filter(p_brand="Brand#23", p_container="MED BOX")
    small = rows.filter(c("l_quantity") < 0.2 * c("l_quantity").mean().over("p_partkey"))
    return small.select(avg_yearly=c("l_extendedprice").sum() / 7)


def q18(t):
    quantities = t.lineitem.group_by("l_orderkey").agg(quantity=c("l_quantity").sum())
    rows = join(
        t.orders, quantities.filter(c("quantity") > 300), "o_orderkey", "l_orderkey", "semi"
    )
    rows = join(rows, t.lineitem, "o_orderkey", "l_orderkey")
    rows = join(rows, t.customer, "o_custkey", "c_custkey")
    keys = ["c_name", "o_custkey", "o_orderkey", "o_orderdate", "o_totalprice"]
    totals = rows.group_by(keys).agg(c("l_quantity").sum())
    return totals.sort(["o_totalprice", "o_orderdate"], descending=[True, False]).head(100)


def q19(t):
    def kind(brand, size, containers, least, largest):
        return (
            (c("p_brand") == f"Brand#{brand}")
            & c("p_container").is_in([f"{size} {name}" for name in containers.split()])
            & c("l_quantity").is_between(least, least + 10)
            & c("p_size").is_between(1, largest)
        )

    rows = join(t.part, t.lineitem, "p_partkey", "l_partkey").filter(
        c("l_shipmode").is_in(["AIR", "AIR REG"]),
        kind(12, "SM", "CASE BOX PACK PKG", 1, 5)
        | kind(23, "MED", "BAG BOX PKG PACK", 10, 10)
        | kind(34, "LG", "CASE BOX PACK PKG", 20, 15),
        l_shipinstruct="DELIVER IN PERSON",
    )
    return rows.select(revenue=PRICE.sum())


def q20(t):
    shipped = t.lineitem.filter(within("l_shipdate", date(1994, 1, 1), date(1995, 1, 1)))
    halves = shipped.group_by("l_partkey", "l_suppkey").agg(half=c("l_quantity").sum() * 0.5)
    stock = join(t.part, t.partsupp, "p_partkey", "ps_partkey")
    stock = join(stock, halves, ["p_partkey", "ps_suppkey"], ["l_partkey", "l_suppkey"])
    excess = stock.filter(c("p_name").str.starts_with("forest"), c("ps_availqty") > c("half"))
    rows = join(t.supplier, t.nation, "s_nationkey", "n_nationkey")
    rows = join(rows, excess, "s_suppkey", "ps_suppkey", "semi").filter(n_name="CANADA")
    return rows.select("s_name", "s_address").sort("s_name")


def q21(t):
    late = t.lineitem.filter(c("l_receiptdate") > c("l_commitdate"))
    suppliers = t.lineitem.group_by("l_orderkey").agg(suppliers=c("l_suppkey").n_unique())
    late_suppliers = late.group_by("l_orderkey").agg(late_suppliers=c("l_suppkey").n_unique())
    rows = join(late, t.supplier, "l_suppkey", "s_suppkey")
    rows = join(rows, t.nation, "s_nationkey", "n_nationkey")
    rows = join(rows, t.orders, "l_orderkey", "o_orderkey")
    rows = rows.join(suppliers, on="l_orderkey").join(late_suppliers, on="l_orderkey")
    rows = rows.filter(
        c("suppliers") > 1, late_suppliers=1, n_name="SAUDI ARABIA", o_orderstatus="F"
    )
    counts = rows.group_by("s_name").agg(numwait=pl.len())
    return counts.sort(["numwait", "s_name"], descending=[True, False]).head(100)


def q22(t):
    coded = t.customer.with_columns(code=c("c_phone").str.slice(0, 2))
    coded = coded.filter(c("code").is_in(["13", "31", "23", "29", "30", "18", "17"]))
    usual = coded.filter(c("c_acctbal") > 0).select(usual=c("c_acctbal").mean())
    rows = join(coded, t.orders, "c_custkey", "o_custkey", "anti").join(usual, how="cross")
    rich = rows.filter(c("c_acctbal") > c("usual"))
    return rich.group_by("code").agg(numcust=pl.len(), total=c("c_acctbal").sum()).sort("code")


QUERIES = {number: globals()[f"q{number}"] for number in range(1, 23)}
