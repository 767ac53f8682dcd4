"""The questions that people bring to a job's page."""

import os
import re
import signal
import time
from functools import partial
from pathlib import Path

import polars as pl
import pytest

import cmr
import gridbatch_ops as gb
from cmr.client.session import session
from cmr.protocol import names
from cmr.protocol.rows import delete_group
from cmr.report import facts
from cmr.report.advice import advice
from cmr.report.breakdown import Step
from cmr.report.timeline import Bar, History, WorkerTimeline
from cmr.task.sizing import Sizing
from tests.conftest import command, script, until
from tests.report.conftest import HOSTILE, page_of


def dollars(text):
    return [float(found) for found in re.findall(r"\$([\d.]+)", text)]


@pytest.mark.parametrize("where", ["folder", "s3"])
def test_a_report_just_as_a_workers_job_ends_has_the_final_cost(where, request, spawn, tab):
    if where == "s3":
        request.getfixturevalue("on_aws")
    worker = spawn("-m", "cmr", "worker")
    cmr.configure(slots=0, split_bytes=1)
    job = cmr.from_items(range(12)).write_text(f"{session().url}-out")
    tab.open(job.report())
    assert "not final" not in tab.text("main")
    at_once = tab.run("facts.cost.usage")

    worker.terminate()
    worker.wait()
    assert at_once["ledger_writes"] == pytest.approx(
        job.facts()["cost"]["usage"]["ledger_writes"], abs=5
    )
    assert at_once["ledger_writes"] > 3 * 12


def test_a_cost_that_lacks_a_workers_count_is_marked(tab, monkeypatch):
    job = cmr.from_items([1]).write_text("out")
    assert job.facts()["cost"]["final"]
    session().call(delete_group, names.usage_group(job.id))
    monkeypatch.setattr(facts, "_SETTLING_SECONDS", 0)
    tab.open(job.report())
    assert "not final" in tab.text('.figure[href="#cost"]')
    assert "the last requests of 1 worker have not been recorded" in tab.text("#cost")


def test_one_total_is_the_sum_of_the_stages_and_the_dearest_is_marked(tab):
    cmr.configure(split_bytes=1)
    cmr.from_items(range(30)).map_reduce(lambda n: [(0, n)], combiner=sum, partitions=1).count()
    tab.open(cmr.last_job().report())
    rows = tab.run("[...document.querySelector('#cost table').rows].map(row => row.innerText)")
    *parts, whole = map(dollars, rows[1:])
    assert whole[0] == pytest.approx(sum(part[0] for part in parts), rel=0.03)
    assert whole[0] == pytest.approx(whole[1] + whole[2], rel=0.02)
    assert dollars(tab.tile("Cost, if on AWS")) == whole[:1]
    assert [row.split("\t")[0] for row in rows if "dearest" in row] == ["1 map dearest"]


def test_a_hot_reducer_shows_its_key_its_progress_and_the_time_left(tab, dashboard):
    def by_customer(n):
        yield HOSTILE if n % 4 else f"customer {n}", n

    def slowly(key, values):
        for _ in values:
            if key == HOSTILE and not os.path.exists("go"):
                time.sleep(0.01)
        yield key

    cmr.configure(lease_seconds=1.5)
    rounds = cmr.from_items(range(4000)).map_reduce(by_customer, slowly, partitions=4)
    job = rounds.write_jsonl("out", wait=False)
    hot = until(lambda: (task := job.status().oldest) and task.share and task.seconds_left and task)
    assert 20 < job.status().phases[1].seconds_left < 90  # 3,000 values of at least 10 ms.

    tab.open(page_of(dashboard, job))
    assert re.fullmatch(r"about (\d\d s|1 min.*)", tab.tile("Time left"))
    assert re.search(rf"task {hot.task} of stage 2 .*records done, about \d+%", tab.text("#notes"))
    assert tab.box("#notes .track div")["width"] > 0
    assert " of " not in tab.tile("Tasks done")
    assert tab.count("#skew tr") == 2
    for said in (repr(HOSTILE), "3,000 rows", f"task {hot.task} of stage 2 reduce"):
        assert said in tab.text("#skew")
    until(lambda: tab.refresh() or f"hot key {HOSTILE!r}" in tab.text("#advice"), 20)
    Path("go").touch()
    job.wait()


@pytest.mark.parametrize("verb", ["join", "group", "distribute", "sort"])
def test_a_tables_hot_key_is_named(verb):
    key = pl.when(pl.col("n") % 2 == 0).then(-7).otherwise("n")
    rows = gb.from_frame(pl.select(n=pl.int_range(200_000)).with_columns(k=key, j=pl.lit("x")))
    cmr.configure(memory_bytes="16MB")
    table, name = {
        "join": (rows.join(rows.select(k="n"), on="k", how="full"), "-7"),
        "group": (rows.group_by("k", "j").agg(pl.col("n").median()), "(-7, 'x')"),
        "distribute": (rows.distribute("k", chunks=8), "-7"),
        "sort": (rows.sort("k"), "-7"),
    }[verb]
    (skew,) = table.write_parquet("out").facts()["skew"]
    ((found, amount, _),) = skew["keys"]
    assert found == name
    assert int(amount.split()[0].replace(",", "")) == pytest.approx(100_000, rel=0.1)


def test_an_even_shuffle_has_no_chart(tab):
    rows = gb.from_frame(pl.select(k=pl.int_range(50_000))).distribute("k", chunks=8)
    tab.open(rows.write_parquet("out").report())
    assert (tab.count("#skew"), tab.count("#skipped"), tab.tile("Skipped records")) == (0, 0, "")


def test_a_secret_is_masked_in_a_key_and_in_what_a_task_printed(monkeypatch):
    def fail(key, _):
        print(key)
        raise cmr.UsageError("No.")

    monkeypatch.setenv("TOKEN", "hunter2" * 3)
    cmr.configure(env=["TOKEN"])
    pairs = cmr.from_items(range(999)).map_reduce(
        lambda n: [(os.environ["TOKEN"], n)], fail, partitions=2
    )
    with pytest.raises(cmr.JobFailedError):
        pairs.count()
    found = cmr.last_job().facts()
    assert (found["skew"][0]["keys"][0][0], found["failure"]["printed"]) == ("'$TOKEN'", "$TOKEN\n")
    assert "hunter2" not in str(found)


def test_a_failed_job_shows_each_error_with_its_output_and_no_stage_waits(tab):
    def fickle(record):
        if record == "bad":
            raise KeyError(record)
        yield 1, record

    def worse(key, values):
        with open("tries", "a") as tries:
            tries.write("x")
        number = len(Path("tries").read_text())
        print("this is try", number)
        raise SystemExit(f"error {number}")

    cmr.configure(max_bad_records=1)
    with pytest.raises(cmr.JobFailedError):
        cmr.from_items(["bad", "good"]).map_reduce(fickle, worse).write_text("out")
    tab.open(cmr.last_job().report())
    errors = tab.run("[...document.querySelectorAll('#failures details')].map(e => e.textContent)")
    assert [re.findall(r"(?:error|try) (\d)\b", text) for text in errors] == [
        [number] * 3 for number in "123"
    ]
    assert "this is try 3" in tab.text("#error .printed")
    assert tab.box("#error .printed")["x"] > tab.box("#error pre")["right"]
    assert (tab.tile("Skipped records"), tab.tile("Failed or cut off")) == ("1", "3")
    assert (tab.text("#stages").count("not run"), "waiting" in tab.text("#stages")) == (2, False)


def test_the_tiles_agree_with_the_page_once_the_only_worker_is_killed(tab, dashboard, spawn):
    worker = spawn("-m", "cmr", "worker")
    cmr.configure(slots=0)
    job = cmr.from_items([60]).map(time.sleep).write_text("out", wait=False)
    until(lambda: (task := job.status().oldest) and task.task == 0)
    worker.send_signal(signal.SIGKILL)
    worker.wait()
    tab.open(page_of(dashboard, job))
    assert "No worker is running" in tab.text("#notes")
    assert (tab.tile("Workers now"), tab.tile("Failed or cut off")) == ("0", "1")
    assert "cut off" in tab.text(".legend")
    assert "Lost 1 attempt" in tab.text("#events")
    job.cancel()


def test_the_time_goes_to_the_slow_function_and_the_profile_to_its_line(tab):
    job = script(
        """
        def look_up(n):
            time.sleep(0.08)

        def parse(n):
            time.sleep(0.02)
            look_up(n)
            yield n % 2, n

        cmr.from_items(range(44)).map_reduce(parse, combiner=sum).count()
        """
    )
    command("run", "--profile", "--split-bytes", "1MB", job)
    tab.open(Path(command("report").stdout.strip()))
    assert "Your function parse stage 1 map" in tab.text("#steps .measure")
    assert tab.run("facts.steps[0].share") > 0.5  # Starting processes takes much of the rest.
    assert "your own code, most of all on parse" in tab.text("#advice")
    inner = '#flame [data-key="parse (job.py)"] [data-key="look_up (job.py)"]'
    assert tab.box(inner)["width"] / tab.box(".flame")["width"] == pytest.approx(0.8, abs=0.12)
    assert tab.text(f"{inner} .line") == "line 5"
    tab.click(f"{inner} button")
    assert tab.box(inner)["width"] == tab.box(".flame")["width"]
    assert tab.complaints == []


def test_reading_shuffling_writing_and_waiting_are_told_apart():
    pl.select(n=pl.int_range(2_000_000)).with_columns(k=pl.col("n").hash()).write_csv("in.csv")
    job = gb.read_csv("in.csv").distribute("k", chunks=4).write_parquet("out")
    labels = {step["label"] for step in job.facts()["steps"]}
    assert labels >= {"Reading input", "Shuffling", "Writing output"}
    assert not any("function" in label for label in labels)

    cmr.from_items(range(8)).map(str, calls_per_second=10).count()
    found = cmr.last_job().facts()
    assert (found["steps"][0]["label"], found["flame"]) == ("Waiting for the rate limit", None)


def test_splits_choices_and_adoptions_are_told(tab):
    def pairs(line):
        time.sleep(0.05)
        yield 1, line

    def counted(reducer):
        return cmr.read_text("in.txt").map_reduce(pairs, reducer).count()

    def refuse(key, values):
        raise cmr.UsageError("Not yet.")

    Path("in.txt").write_text("x\n" * 45)
    with pytest.raises(cmr.JobFailedError):
        counted(refuse)
    first = cmr.last_job()
    tab.open(first.report())
    assert re.search(r"Decided: shuffle into 1 partition.*Split \d task", tab.text("#events"))
    assert "from splits" in tab.text("#stage-0")

    cmr.configure(resume=first.id)
    counted(lambda key, values: [key])
    tab.open(cmr.last_job().report())
    assert re.search(rf"Adopted \d tasks from job {first.id}", tab.text("#events"))


def test_an_adopted_shuffle_keeps_its_hot_key_when_the_stages_are_numbered_anew():
    def refuse(key, values):
        raise cmr.UsageError("Not yet.")

    def shuffled(records, reducer=lambda key, values: [key]):
        return records.map_reduce(lambda n: [(min(n, 3), n)], reducer, partitions=4)

    hot = shuffled(cmr.from_items(range(4000)))
    with pytest.raises(cmr.JobFailedError):
        shuffled(hot, refuse).count()
    cmr.configure(resume=cmr.last_job().id)
    shuffled(cmr.from_items([1])).union(shuffled(hot)).count()
    (skew,) = cmr.last_job().facts()["skew"]
    assert (skew["title"], skew["keys"][0][0]) == ("From stage 2 map to stage 3 reduce", "3")


@pytest.mark.parametrize(
    ("activity", "outcome"), [("starting", "committed"), ("wasted", "released")]
)
def test_a_slow_start_or_a_cancelled_task_calls_for_no_advice(activity, outcome):
    worker = WorkerTimeline("w", 0, 9, "stayed", 1, 0, True)
    history = History(9, [worker], [Bar(0, 0, 0, 9, 0, 0, outcome, False, ())])
    assert advice([], [Step(0, activity, "", 9, 1)], [], history, profiled=False) == []


def test_a_shuffle_of_two_rounds_names_its_hot_key(monkeypatch):
    monkeypatch.setattr("cmr.connectors.submission.Sizing", partial(Sizing, one_round_segments=10))
    rows = gb.from_frame(pl.select(k=pl.int_range(40_000).clip(0, 20_000)))
    found = rows.distribute("k", chunks=16).write_parquet("out").facts()
    (skew,) = found["skew"]
    assert skew["title"] == "From stage 1 map to stage 3 reduce"
    assert "the largest of 16" in skew["caption"]
    assert [key[0] for key in skew["keys"]] == ["20000"]
