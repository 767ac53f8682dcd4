"""`max_bad_records` skips a record only for a failure that lasts, and is the record's own."""

import errno
import os
import time
import urllib.error
from http.client import InvalidURL
from types import SimpleNamespace

import polars as pl
import pytest
from botocore.exceptions import ClientError

import cmr
import gridbatch_ops as gb
from cmr.task.blame import Blame, blame


@pytest.fixture(autouse=True)
def _skipping(monkeypatch):
    monkeypatch.setattr("cmr.protocol.attempts.MAX_FAILURES", 1)
    cmr.configure(max_bad_records=5)


def failing(kind="ApiError", cause=None, context=None, **attributes):
    error = type(kind, (Exception,), attributes)()
    error.__cause__, error.__context__ = cause, context
    return error


def from_aws(code, status):
    reply = {"Error": {"Code": code}, "ResponseMetadata": {"HTTPStatusCode": status}}
    return ClientError(reply, "GetObject")


def from_urllib(status):
    return urllib.error.HTTPError("http://127.0.0.1/a", status, "", None, None)


@pytest.mark.parametrize(
    ("error", "verdict"),
    [
        (failing(status_code=429), Blame.SERVICE),
        (failing(response=SimpleNamespace(status_code=503)), Blame.SERVICE),
        (failing(status=401), Blame.SERVICE),
        (failing("APIConnectionError"), Blame.SERVICE),
        (failing(cause=TimeoutError()), Blame.SERVICE),
        (failing(context=ConnectionResetError()), Blame.SERVICE),
        (ExceptionGroup("", [from_urllib(502)]), Blame.SERVICE),
        (RuntimeError("Rate limit reached"), Blame.SERVICE),
        (from_aws("ThrottlingException", 400), Blame.SERVICE),
        (RuntimeError("API returned 503: try later"), Blame.SERVICE),
        (ValueError("HTTP 429 Too Many Requests"), Blame.SERVICE),
        (InvalidURL("a b"), Blame.RECORD),
        (NameError("typo"), Blame.JOB),
        (from_aws("NoSuchKey", 404), Blame.RECORD),
        (from_urllib(404), Blame.RECORD),
        (failing(status_code=422), Blame.RECORD),
        (ValueError("invalid literal: 'timed out'"), Blame.RECORD),
        (RuntimeError("bad record 429"), Blame.RECORD),
        (FileNotFoundError(errno.ENOENT, "", "photos/cat7.jpg"), Blame.RECORD),
        (FileNotFoundError(errno.ENOENT, "", "/models/weights.bin"), Blame.JOB),
        (OSError(errno.ENOSPC, "", "cat7"), Blame.JOB),
        (MemoryError(), Blame.JOB),
    ],
)
def test_whose_fault_an_error_is(error, verdict):
    assert blame(error, {"photo": "cat7"}) is verdict


def flaky(seconds):
    """Fails for 3 until that long after its first try, and for 5 always."""

    def check(n):
        cmr.increment("calls")
        if n == 3:
            new = not os.path.exists("tried")
            open("tried", "a").close()
            if new or time.time() < os.stat("tried").st_mtime + seconds:
                raise RuntimeError("passing")
        if n == 5:
            raise from_urllib(404)
        return n

    return check


NUMBERS = pl.DataFrame({"n": range(8)}, schema={"n": pl.Int16})


def popping(check):
    return lambda row: {"n": check(row.pop("n"))}


@pytest.mark.parametrize(
    "run",
    [
        lambda items, check: items.map(lambda n: [n, n]).map(lambda box: check(box.pop())),
        lambda items, check: items.filter(lambda n: check(n) >= 0),
        lambda items, check: items.flat_map(lambda n: (check(n) for _ in "1")),
        lambda items, check: items.map_reduce(lambda n: [(0, check(n))], lambda _, all: list(all)),
        lambda items, check: items.map_reduce(
            lambda n: [(n, n), (n, 0)], lambda _, values: [check(sum(values))], partitions=1
        ),
        lambda _, check: gb.from_frame(NUMBERS).map(popping(check)),
        lambda _, check: gb.from_frame(NUMBERS).map(
            lambda frame: frame.filter([check(n) >= 0 for n in frame["n"]]), batch=True
        ),
    ],
    ids=["map", "filter", "flat_map", "mapper", "reducer", "record", "batch"],
)
def test_a_passing_failure_skips_nothing_and_a_lasting_one_skips_its_record(run):
    found = run(cmr.from_items(range(8)), flaky(0.2)).collect()
    if isinstance(found, pl.DataFrame):
        assert found.schema == NUMBERS.schema
        found = found["n"].to_list()
    assert found == [0, 1, 2, 3, 4, 6, 7]
    (skipped,) = cmr.last_job().skipped
    assert "404" in skipped.error
    assert "5" in skipped.record
    assert cmr.last_job().counters == {"calls": 8}


def test_a_batch_function_of_a_join_skips_only_its_bad_pairs():
    texts = pl.DataFrame(
        {"k": range(1000), "v": ["x" if k in (7, 900) else "1" for k in range(1000)]}
    )
    pairs = gb.from_frame(texts).join(
        gb.from_frame(texts.select("k")), lambda a, _: a.cast({"v": int}), on="k", batch=True
    )
    assert sorted(pairs.collect()["k"]) == [k for k in range(1000) if k not in (7, 900)]
    assert len(cmr.last_job().skipped) == 2


def test_an_error_about_a_value_may_come_from_an_outage():
    def look_up(n, began=[]):  # noqa: B006
        began.append(time.monotonic())
        time.sleep(0.001)
        return ({"value": n} if began[-1] > began[0] + 2 else {"error": "down"})["value"]

    assert cmr.from_items([1]).map(look_up).collect() == [1]


def busy(_):
    raise from_urllib(429)


@pytest.mark.parametrize(
    ("run", "why"),
    [
        (lambda items: items.map(busy), "a service or the network was busy"),
        (lambda items: items.map(lambda _: __import__("nowhere")), "in the job's code"),
        (lambda items: items.map(lambda _, f=cmr.per_process(lambda: 1 / 0): f()), "job's code"),  # noqa: B008
        (lambda items: items.map_reduce(lambda n: [(n, n)], combiner=int), "not for one input"),
        (lambda items: items.map(os._exit), "cannot be traced to one record"),
    ],
)
def test_where_the_setting_does_not_apply_the_error_says_why(run, why):
    with pytest.raises(cmr.JobFailedError, match=f"max_bad_records does not apply: .*{why}"):
        run(cmr.from_items([1])).collect()
