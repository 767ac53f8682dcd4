"""Functions whose calls are dear: they overlap, are tried again, and are not repeated."""

import asyncio
import os
import sys
import threading
import time
import zipfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest

import cmr
import gridbatch_ops as gb
from cmr.task.retries import backoff_seconds


class RateLimitError(Exception):
    pass


def one_task(count):
    cmr.configure(split_bytes="1MB")
    return cmr.from_items(range(count))


def tries_of(n):
    """Counted in a file, which no retry takes back."""
    with open(f"tries-{n}", "a") as file:
        file.write("x")
        return file.tell()


def test_coroutines_overlap_up_to_their_limit_and_keep_their_order():
    state = cmr.per_process(lambda: SimpleNamespace(now=0, full=asyncio.Event()))

    async def slow(n):
        state().now += 1
        if (seen := state().now) == 5:
            state().full.set()
        await state().full.wait()
        await asyncio.sleep(0.01 * (n % 3))
        state().now -= 1
        return n, seen

    numbers, seen = zip(*one_task(40).map(slow, concurrency=5).collect(), strict=True)
    assert (numbers, max(seen)) == (tuple(range(40)), 5)


def test_plain_functions_overlap_on_threads():
    together = cmr.per_process(lambda: threading.Barrier(4, timeout=20))
    met = one_task(12).flat_map(lambda n: (together().wait(), [n, n])[1], concurrency=4)
    assert met.collect() == sorted([*range(12)] * 2)


def test_every_step_takes_an_async_function():
    async def twice(n):
        yield n
        yield n

    async def is_odd(n):
        return n % 2

    async def total(numbers):
        return [sum(numbers)]

    found = one_task(6).filter(is_odd).flat_map(twice).map_batches(total, 4)
    assert found.collect() == [8, 10]
    assert found.map(lambda n: asyncio.sleep(0, n), concurrency=2).collect() == [8, 10]


@pytest.mark.parametrize(("error", "options"), [(RateLimitError, {}), (ValueError, {"retries": 2})])
def test_only_the_call_that_failed_is_tried_again(error, options):
    async def flaky(record):
        cmr.increment("dollars", 0.25)
        record.append("changed")
        if tries_of(record[0]) < 3 and record[0] == 9:
            raise error
        return record

    found = one_task(10).map(lambda n: [n]).map(flaky, **options).collect()
    assert found == [[n, "changed"] for n in range(10)]
    assert [len(Path(f"tries-{n}").read_text()) for n in range(10)] == [1] * 9 + [3]
    assert cmr.last_job().counters == {"dollars": 2.5}


def test_pauses_grow_and_honour_the_server():
    def pause(error, tries, retries=50):
        return backoff_seconds(error, (), tries, retries, may_skip=False)

    assert pause(RateLimitError(), 0) <= 0.25 < 1 <= pause(RateLimitError(), 3) <= 2
    assert 30 <= pause(RateLimitError(), 49) <= 60
    assert pause(RateLimitError(), 2, retries=2) is pause(NameError(), 0) is None
    told = RateLimitError()
    told.response = SimpleNamespace(headers={"Retry-After": "7"})
    assert pause(told, 0) == 7


@pytest.mark.parametrize("is_async", [False, True])
def test_a_call_that_hangs_is_named_and_can_be_skipped(is_async):
    Path("a.txt").write_text("one\nhang\nthree\n")
    Path("b.txt").write_text("four\n")

    def plain(line):
        time.sleep(600 * (line == "hang"))
        return line, Path(cmr.current_file()).name

    async def coroutine(line):
        await asyncio.sleep(600 * (line == "hang"))
        return line, Path(cmr.current_file()).name

    options = {"concurrency": 3, "timeout_seconds": 0.3, "retries": 0}
    lines = cmr.read_text("*.txt").map(coroutine if is_async else plain, **options)
    cmr.configure(max_bad_records=1)
    assert lines.collect() == [("one", "a.txt"), ("three", "a.txt"), ("four", "b.txt")]
    (skipped,) = cmr.last_job().skipped
    assert skipped.place.endswith("a.txt, line 2")
    assert "0.3 s (timeout_seconds)" in skipped.error


def test_a_failed_call_shows_the_users_traceback_and_its_record():
    async def inverse(n):
        return 1 / (n - 3)

    with pytest.raises(cmr.JobFailedError, match=r"(?s)in inverse.*ZeroDivision.*item 3") as raised:
        one_task(100).map(inverse, concurrency=4).collect()
    assert "overlapping" not in str(raised.value)


@pytest.mark.parametrize("table", [False, True])
def test_a_fault_further_on_repeats_no_call(table):
    def dear(record):
        return {"n": record["n"], "tries": tries_of(record["n"])}

    def fails_once(record):
        assert tries_of("later") > 1
        return record

    records = one_task(5).map(lambda n: {"n": n})
    if table:
        schema = {"n": pl.Int64, "tries": pl.Int64}
        rows = gb.from_dataset(records).map(dear, retries=0, schema=schema).to_dataset()
    else:
        rows = records.map(dear, retries=0)
    assert [record["tries"] for record in rows.map(fails_once).collect()] == [1] * 5


def test_head_still_stops_early():
    assert one_task(1000).map(tries_of, concurrency=2).head(3).collect() == [1, 1, 1]
    assert len(list(Path().glob("tries-*"))) < 25


@pytest.mark.parametrize("options", [{}, {"concurrency": 3}])
def test_batches_are_full_and_a_bad_record_is_found_in_one(options):
    assert one_task(10).map_batches(lambda b: [len(b)], 4, **options).collect() == [4, 4, 2]

    def inverses(batch):
        while batch:
            yield 6 // (batch.pop(0) - 3)

    cmr.configure(max_bad_records=1)
    found = one_task(6).map_batches(inverses, batch_size=4, **options).collect()
    assert (found, cmr.last_job().skipped[0].record) == ([-2, -3, -6, 6, 3], "3")


@pytest.mark.parametrize("options", [{}, {"concurrency": 2}])
@pytest.mark.parametrize(
    ("format", "doubled"),
    [
        ("polars", lambda f: f.with_columns(pl.col("n") * 2, size=f.height)),
        ("numpy", lambda f: f | {"n": f["n"] * 2, "size": np.full(len(f["n"]), len(f["n"]))}),
        ("pandas", lambda f: f.assign(n=f.n * 2, size=len(f))),
        (
            "arrow",
            lambda f: f.set_column(0, "n", [f["n"].to_numpy() * 2]).append_column(
                "size", [[len(f)] * len(f)]
            ),
        ),
    ],
)
def test_a_tables_batches_in_each_format(format, doubled, options):
    pl.DataFrame({"n": range(7), "s": [*"abcdef", None]}).write_parquet("a", row_group_size=2)
    table = gb.read_parquet("a").map(
        doubled, batch=True, batch_size=3, batch_format=format, **options
    )
    expected = zip(range(0, 14, 2), [*"abcdef", None], [3] * 6 + [1], strict=True)
    assert table.collect().rows() == list(expected)


def test_a_tables_async_function_keeps_types_and_outputs():
    async def sort_out(row):
        await asyncio.sleep(0.01 * (row["n"] % 2))
        yield "odd" if row["n"] % 2 else "even", row

    table = gb.from_frame(pl.DataFrame({"n": range(1000, 1006)}, {"n": pl.Int16}))
    odd, _ = table.map(sort_out, outputs=("odd", "even"), concurrency=4)
    assert odd.collect().equals(pl.DataFrame({"n": [1001, 1003, 1005]}, {"n": pl.Int16}))
    assert odd.schema == {"n": pl.Int16}


@pytest.mark.parametrize("on_s3", [False, True], ids=["folder", "s3"])
def test_a_stream_reads_only_what_is_asked_for(on_s3, request):
    if on_s3:
        request.getfixturevalue("on_aws")
    with zipfile.ZipFile("a.zip", "w") as archive:
        archive.writestr("large", bytes(20_000_000))
        archive.writestr("small", "text")
    Path("b.zip").touch()

    def small(pair):
        path, file = pair
        return file.read() if path.endswith("b.zip") else zipfile.ZipFile(file).read("small")

    streams = cmr.read_files("*.zip", stream=True)
    assert streams.map(small).collect() == [b"text", b""]
    assert cmr.last_job().metrics["input_bytes"] < 1000
    with pytest.raises(cmr.UsageError, match="only in a job's functions"):
        streams.collect()[0][1].read()


def test_a_stream_starts_again_when_its_call_does():
    def flaky(pair):
        text = pair[1].read()
        assert tries_of("file") > 1
        return text

    Path("a").write_text("whole")
    assert cmr.read_files("a", stream=True).map(flaky, retries=1).collect() == [b"whole"]


def test_lines_go_through_a_program():
    lines = one_task(200_000).map(lambda n: (n, "é"))
    assert lines.map_command(["cat"]).collect() == [f"{n}\té" for n in range(200_000)]
    assert lines.map_command(["sort", "-rn"]).head(1).collect()[0].endswith("\té")
    assert one_task(9).map_command(["head", "-n", "2"]).collect() == ["0", "1"]
    assert one_task(1).map_command(["printf", "%s\\r\\n\\nend", "$HOME; x"]).collect() == [
        *("$HOME; x", "", "end")
    ]


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ([sys.executable, "-c", "print(1); exit('no licence')"], "(?s)no licence.*with code 1"),
        (["no-such-program"], "cannot start 'no-such-program'"),
        (["printf", "a\\377"], "not UTF-8"),
        ("grep x", "uses no shell"),
    ],
)
def test_a_program_that_fails(argv, message):
    with pytest.raises(cmr.Error, match=message):
        one_task(3).map_command(argv).collect()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"concurrency": 0}, "from 1 to 10,000"),
        ({"retries": -1}, "from 0"),
        ({"timeout_seconds": float("nan")}, "above 0"),
        ({"timeout": 1}, "has no timeout=. It has concurrency"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(cmr.UsageError, match=message):
        one_task(1).map(abs, **options)


def test_a_slot_has_its_share_of_threads():
    names = ("POLARS_MAX_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "RAYON_NUM_THREADS")
    (found,) = one_task(1).map(lambda _: {os.environ[name] for name in names}).collect()
    assert len(found) == 1


def test_an_async_reducer_is_refused_before_the_job_starts():
    class Reducer:
        async def __call__(self, key, values):
            yield key

    for reducer in (Reducer(), Reducer().__call__):
        with pytest.raises(cmr.UsageError, match="must be a plain function"):
            cmr.from_items([1]).map_reduce(lambda n: [(n, n)], reducer)
