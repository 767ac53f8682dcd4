"""Random pipelines over random chunkings, against Polars in one process."""

import polars as pl
from hypothesis import given, settings
from hypothesis import strategies as st
from polars.testing import assert_frame_equal

import cmr
from tests.gridbatch.tables import chunked

c = pl.col
SCHEMA = pl.Schema({"k": pl.Int64, "s": pl.String, "v": pl.Int64})
COLUMNS = SCHEMA.names()
rows = st.tuples(
    st.none() | st.integers(0, 3),
    st.sampled_from([None, "", "a", "b"]),
    st.none() | st.integers(-9, 9),
)
frames = st.lists(rows, max_size=14).map(lambda r: pl.DataFrame(r, SCHEMA, orient="row"))
cuts = st.lists(st.integers(0, 5), max_size=3)


def same(step):
    return step, step


def joining(how, together):
    def step(left, right, **options):
        joined = left.join(right.select("k", "v"), on="k", how=how, **options)
        if how in ("semi", "anti"):
            return joined
        return joined.select("k", "s", v=c("v").fill_null(0) - c("v_right").fill_null(1))

    return lambda t, other: step(t, other, together=together), step


def differences(frame):
    return frame.with_columns(v=c("v").shift(-1).fill_null(0) - c("v").fill_null(0)).head(-1)


# Each takes a table and another, and keeps the schema.
IN_ORDER = [
    same(lambda t, _: t.filter(c("v") > -3)),
    same(lambda t, _: t.with_columns(k=c("v") % 3)),
    same(lambda t, _: t.rename({"k": "v", "v": "k"}).select(COLUMNS)),
    same(lambda t, _: t.drop("s").with_columns(s=pl.lit("z")).select(COLUMNS)),
    same(lambda t, other: t.union(other) if hasattr(t, "union") else pl.concat([t, other])),
    same(lambda t, _: t.head(4)),
    (lambda t, _: t.map(dict, schema=SCHEMA), lambda f, _: f),
    (
        lambda t, _: t.sort(["s", "k"], [True, False]),
        lambda f, _: f.sort(["s", "k"], descending=[True, False], maintain_order=True),
    ),
    (
        lambda t, _: t.neighbor(
            2, lambda a, b: a | {"v": (b["v"] or 0) - (a["v"] or 0)}, schema=SCHEMA
        ),
        lambda f, _: differences(f),
    ),
    (lambda t, _: t.recurse(lambda a, b: b, schema=SCHEMA), lambda f, _: f.tail(1)),
]
IN_ANY_ORDER = [
    *IN_ORDER[:5],
    (lambda t, _: t.distribute("k", 3), lambda f, _: f),
    (lambda t, _: t.distribute(["s", "k"], 2), lambda f, _: f),
    (lambda t, _: t.sort("v", within_chunks=True), lambda f, _: f),
    same(lambda t, _: t.group_by("k", "s").agg(c("v").sum())),
    same(lambda t, _: t.group_by("k").agg(c("s").max(), c("v").n_unique().cast(pl.Int64))),
    (
        lambda t, other: t.cartesian(other.head(2)).select("k", s="s_right", v="v"),
        lambda f, other: f.join(other.head(2), how="cross").select("k", s="s_right", v="v"),
    ),
    *(joining(how, how != "left") for how in ("inner", "left", "right", "full", "semi", "anti")),
]


@settings(max_examples=70)
@given(
    inputs=st.tuples(frames, frames),
    chunkings=st.tuples(cuts, cuts),
    ordered=st.lists(st.sampled_from(IN_ORDER), max_size=3),
    unordered=st.lists(st.sampled_from(IN_ANY_ORDER), max_size=3),
    columns=st.sampled_from([COLUMNS, ["v"], ["s", "k"]]),
    split_bytes=st.sampled_from([None, 200]),
)
def test_any_pipeline_agrees_with_polars(
    inputs, chunkings, ordered, unordered, columns, split_bytes
):
    cmr.configure(split_bytes=split_bytes)
    frame, other_frame = inputs
    table, other = (chunked(f, *sizes) for f, sizes in zip(inputs, chunkings, strict=True))
    for ours, theirs in ordered + unordered:
        table, frame = ours(table, other), theirs(frame, other_frame)
    found = table.select(columns).collect()
    assert_frame_equal(found, frame.select(columns), check_row_order=not unordered)
