"""Workloads with one text for a `Table` and a `LazyFrame`. `read` takes an input's name."""

import datetime as dt

import polars as pl

SESSION_GAP = dt.timedelta(hours=12)


def latest(read):
    return read("events").sort("time").unique("user", keep="last")


def windowed(read):
    starts = (pl.col("time").diff() > SESSION_GAP).fill_null(True)
    return read("events").with_columns(session=starts.cum_sum().over("user", order_by="time"))


def top3(read):
    return read("events").sort("cents", "time", descending=True).group_by("user").head(3)


def asof(read):
    events, prices = (read(name).sort("time") for name in ("events", "prices"))
    return events.join_asof(prices, on="time", by="product", check_sortedness=False)
