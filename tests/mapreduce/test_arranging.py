from pathlib import Path

import polars as pl
import pytest

import cmr
import gridbatch_ops as gb


def test_distinct_goes_by_equality_and_keeps_the_first():
    cmr.configure(split_bytes=20)
    records = [1, 1.0, "1", None, None, [1, 2], (1, 2), [1, 2], {3}, frozenset({3}), ("list", 1, 2)]
    records += [{"a": [1], "b": {}}, {"b": {}, "a": [1]}, {"a": (1,), "b": {}}]
    expected = [record for n, record in enumerate(records) if record not in records[:n]]
    assert sorted(map(repr, cmr.from_items(records).distinct().collect())) == sorted(
        map(repr, expected)
    )


@pytest.mark.parametrize("reduced", [False, True])
def test_a_seed_decides_the_records_however_the_work_is_cut(reduced):
    def drawn(split_bytes, partitions):
        cmr.configure(split_bytes=split_bytes)
        records = cmr.from_items({"n": n} for n in range(200))
        if reduced:
            records = records.map_reduce(
                lambda r: [(r["n"], r)], lambda _, values: list(values), partitions=partitions
            )
        numbers = (records.shuffle(1), records.sample(9, seed=1), records.sample(0.5, seed=1))
        shuffled, nine, half = ([r["n"] for r in each.collect()] for each in numbers)
        return shuffled, nine, sorted(half)

    shuffled, nine, half = drawn(None, 1)
    assert (shuffled, nine, half) == drawn(300, 3)
    assert shuffled != sorted(shuffled) == list(range(200))
    assert len(set(nine)) == 9
    assert 70 < len(half) < 130


def test_repartition_and_iter_batches_keep_the_order():
    cmr.configure(split_bytes=50)
    records = cmr.from_items(range(10)).filter(lambda n: n != 4)
    records.repartition(2).write_text("out")
    parts = [path.read_text().split() for path in sorted(Path("out").glob("part-*"))]
    assert parts == [list("0123"), list("56789")]
    assert records.repartition(20).collect() == records.collect()
    assert list(records.iter_batches(4)) == [[0, 1, 2, 3], [5, 6, 7, 8], [9]]


def test_records_become_rows_of_a_stated_schema():
    schema, records = {"n": pl.Int8, "s": pl.String}, cmr.from_items([{"n": 1}, {"s": "a"}])
    records.write_parquet("stated", schema)
    records.write_parquet("found")
    assert pl.read_parquet("stated").schema == gb.from_dataset(records, schema).schema == schema
    assert pl.read_parquet("stated").rows() == pl.read_parquet("found").rows()
    assert gb.from_dataset(records.head(0), schema).collect().schema == schema
    with pytest.raises(cmr.JobFailedError, match="'s'"):
        gb.from_dataset(records, {"n": pl.Int8}).collect()


def test_no_records_at_all():
    nothing, schema = cmr.from_items([]), {"n": pl.Int8}
    nothing.write_parquet("out", schema)
    assert pl.read_parquet("out").schema == schema
    assert gb.from_dataset(nothing, schema).with_row_index().reverse().collect().shape == (0, 2)
    for each in (nothing.shuffle(), nothing.distinct().sample(3), nothing.repartition(2)):
        assert each.collect() == []


def test_values_are_sorted_stably_even_on_disk():
    cmr.configure(memory_bytes="1MB", split_bytes=100_000)
    values = [(n * 7919 % 1000, n) for n in range(30_000)]
    found = cmr.from_items(values).map_reduce(
        lambda value: [(value[1] % 2, value)],
        lambda key, values: [(key, list(values))],
        sort_values_by=lambda value: (-value[0], "text"),
    )
    expected = sorted(values, key=lambda value: -value[0])
    assert dict(found.collect()) == {
        key: [v for v in expected if v[1] % 2 == key] for key in (0, 1)
    }
    with pytest.raises(cmr.UsageError, match="combiner"):
        found.map_reduce(list, combiner=sum, sort_values_by=abs)
