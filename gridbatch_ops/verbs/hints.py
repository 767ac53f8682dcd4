"""One line for a call that we lack, or for a habit from pandas, naming the nearest that we have."""

import inspect
from collections.abc import Callable
from difflib import get_close_matches
from functools import wraps
from typing import TYPE_CHECKING, Any, NoReturn

from cmr.errors import UsageError

_INSTEAD = {
    "sort(by, descending=)": "sort_values sort_index orderBy order_by",
    "unique(subset, keep=)": "drop_duplicates dropDuplicates distinct",
    "filter(pl.col(...).is_duplicated())": "duplicated is_duplicated is_unique",
    "drop_nulls()": "dropna",
    "fill_null(value)": "fillna",
    'fill_null(strategy="forward")': "ffill bfill",
    "cast({name: type})": "astype convert_dtypes match_to_schema",
    "with_columns(name=expression)": "assign withColumn eval insert insert_column hstack",
    "with_columns(pl.col(...).over(keys))": "transform cumcount cumsum rank ngroup",
    "with_columns(pl.all().diff()), or another expression": (
        "diff pct_change interpolate replace round abs clip isna isnull notna notnull"
    ),
    "with_columns(pl.col(...).rolling_mean_by(...)), or group_by_dynamic": "rolling ewm expanding",
    "with_columns(pl.sum_horizontal(...)), or the like": (
        "sum_horizontal mean_horizontal min_horizontal max_horizontal"
    ),
    "filter(expression)": "query where loc mask",
    "filter(pl.int_range(pl.len()) % n == 0)": "gather_every",
    "slice(offset, length)": "iloc gather take row at iat",
    "join(other, on)": "merge",
    'join(other, on, "left") and pl.coalesce': "update combine_first",
    'join(other, how="cross")': "crossJoin",
    "join_asof(other, on=)": "merge_asof",
    "union(other).sort(key)": "merge_sorted",
    "gb.concat([...])": "append vstack extend concat unionAll unionByName",
    "group_by(keys)": "groupby groupBy partition_by",
    "group_by(keys).len()": "value_counts size count",
    "group_by(keys).map_groups(fn)": "applyInPandas get_group",
    "group_by_dynamic(time, every=)": "resample upsample",
    "select(pl.all().n_unique())": "nunique n_unique",
    "select(pl.col(...).sum()), or another aggregate": "agg aggregate corr product mode",
    "agg(pl.all().std()), or another aggregate": "std var null_count",
    "map(fn), or group_by(keys).map_groups(fn)": "apply applymap map_rows map_elements",
    "map(fn, batch=True)": "map_batches map_partitions mapInPandas",
    "unpivot(on, index=)": "melt stack",
    "pivot(on, index=, values=)": "pivot_table unstack transpose T to_dummies",
    "top_k(k, by=)": "nlargest nsmallest",
    "with_row_index()": "reset_index with_row_count",
    "distribute(by)": "set_index",
    "rename({old: new})": "withColumnRenamed",
    "count()": "shape height empty is_empty",
    "collect_schema()": "info printSchema",
    "collect()": "compute execute collect_async item rows to_dict to_dicts to_numpy values",
    "collect().to_pandas()": "to_pandas toPandas",
    "collect().to_arrow()": "to_arrow",
    "head().collect()": "show glimpse fetch inspect",
    "iter_batches(batch_size)": "collect_batches iter_rows iter_slices iterrows itertuples",
    "write_parquet(dest)": "sink_parquet to_parquet sink_ipc write_ipc",
    "write_csv(dest)": "sink_csv to_csv to_excel write_excel",
    "write_jsonl(dest)": "sink_ndjson write_ndjson to_json write_json",
    "write(sink)": "sink_batches to_sql write_database",
    "save(name)": "persist sink_delta sink_iceberg",
    "head(0)": "clear",
    "pipe(function), with collect_schema()": "pipe_with_schema",
    "select, filter, join and group_by": "sql",
    "explain()": "show_graph profile",
    "the table itself, which never changes": "copy",
}
_CALLS = {name: call for call, names in _INSTEAD.items() for name in names.split()}
_KEYWORDS = {
    "ascending": "Use descending=.",
    "na_position": "Use nulls_last=.",
    "inplace": "It returns a new table.",
    "axis": "It works on rows, and drop works on columns.",
    "columns": "Pass them as its first argument.",
    "frac": "Use fraction=.",
    "random_state": "Use seed=.",
    "suffixes": "Use suffix=.",
    "rsuffix": "Use suffix=.",
    "lsuffix": "Use suffix=, which is for the right side.",
    "id_vars": "Use index=.",
    "value_vars": "Use on=.",
    "aggfunc": "Use aggregate_function=.",
    "direction": "Use strategy=.",
    "method": "Use strategy=.",
    "freq": "Use every=.",
    "ignore_index": "A table has no row labels.",
    "as_index": "Keys are always columns.",
    "dropna": "A null key is a group. Use drop_nulls first.",
}


class MissingCallError(UsageError, AttributeError, TypeError):
    """Also what Python expects, so that `hasattr` and the like still work."""


class Hinting:
    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        for name, method in list(vars(cls).items()):
            if inspect.isfunction(method) and not name.startswith("_"):
                setattr(cls, name, _with_hints(method))

    if not TYPE_CHECKING:  # Or a type checker would allow any name.

        def __getattr__(self, name):
            if hasattr(type(self), name):  # A property that has itself raised AttributeError.
                return object.__getattribute__(self, name)
            known = [known for known in dir(type(self)) if not known.startswith("_")]
            nearest = _CALLS.get(name) or next(iter(get_close_matches(name, known)), None)
            advice = f"Use {nearest}." if nearest else f'For a column, use pl.col("{name}").'
            raise MissingCallError(f"A {type(self).__name__} has no {name}. {advice}", name=name)

    def __getitem__(self, key: object) -> NoReturn:
        raise MissingCallError(
            "Brackets do not work here. Use select or agg for columns, filter or slice for rows."
        )

    def __setitem__(self, key: object, value: object) -> NoReturn:
        raise MissingCallError("A table never changes. Use with_columns(name=expression).")

    def __iter__(self) -> NoReturn:
        raise MissingCallError("Groups are lazy. Use agg, or map_groups(fn) to see each one.")


def _with_hints(method: Callable[..., Any]) -> Callable[..., Any]:
    code = method.__code__
    own = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    # Where any keyword is a column's name, only a bool can be taken for a mistake.
    any_name = bool(code.co_flags & inspect.CO_VARKEYWORDS)

    @wraps(method)
    def checked(*arguments: Any, **named: Any) -> Any:
        for name in (name for name in named if name not in own):
            habit = method.__name__ == "group_by" and isinstance(named[name], bool)
            if not any_name or (habit and name in _KEYWORDS):
                nearest = (f"Use {other}=." for other in get_close_matches(name, own))
                advice = _KEYWORDS.get(name) or next(
                    nearest, f"It has {', '.join(own[1:]) or 'none'}."
                )
                raise MissingCallError(f"{method.__name__} has no {name}=. {advice}")
        return method(*arguments, **named)

    return checked
