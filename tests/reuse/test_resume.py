"""`--resume`, from the message of a failed job to what the next run keeps."""

import re
import shlex
from pathlib import Path

import polars as pl
import pytest

import cmr
import gridbatch_ops as gb
from tests.conftest import command, python, script
from tests.mapreduce.test_splitting import calls, noted

SCRIPT = """
from dataclasses import dataclass
import steps

@dataclass(frozen=True)
class Word:
    text: str

def label(line):
    open("calls", "a").write(line + "\\n")
    cmr.increment("dollars", 0.5)
    yield Word(steps.clean(line)), 1

cmr.from_items(["A", "b", "a"]).write_text("prepared")
counts = cmr.read_text("prepared").map_reduce(label, steps.total).collect()
print(sorted(counts), cmr.last_job().counters, sys.argv[1:])
"""
STEPS = """
def clean(line):
    return line.lower()

def total(word, ones):
    yield word.text, sum(ones) + {}
"""


def test_a_script_is_fixed_and_resumed_by_the_command_that_its_failure_gives():
    Path("steps.py").write_text(STEPS.format("None"))
    failed = command("run", "--slots", 1, script(SCRIPT), "two words", check=False)
    (typed,) = re.findall(r"cmr (run --resume .*)", failed.stderr)
    assert re.fullmatch(r"run --resume \S+ --slots 1 job.py 'two words'", typed)
    Path("steps.py").write_text("import math\nNOTHING = 0\n" + STEPS.format("math.ceil(NOTHING)"))
    script("# A remark.\nimport json\n\n" + SCRIPT)
    done = command(*shlex.split(typed.replace("--slots 1", "--slots 2")))
    assert done.stdout == "[('a', 2), ('b', 1)] {'dollars': 1.5} ['two words']\n"
    assert "has done this step of the script" in done.stderr
    assert "Stage 1 map: kept." in done.stderr
    assert re.search("Stage 2 reduce: to be run, because of a change to .*total", done.stderr)
    assert calls().total() == 3


def paid(row):
    noted(row["n"])
    return row


def failed(action):
    with pytest.raises(cmr.JobFailedError, match="resume"):
        action()
    cmr.configure(resume=cmr.last_job().id)


def test_a_table_job_keeps_its_shuffles_and_its_calls(capsys):
    def query(dtype):
        left = gb.read_parquet("in.parquet").map(paid, retries=1)
        joined = left.join(gb.read_parquet("in.parquet"), on="n").sort("n", descending=True)
        return joined.select(pl.col("n").cast(dtype))

    pl.DataFrame({"n": [1, 300, 2]}).write_parquet("in.parquet")
    failed(lambda: query(pl.Int8).save("t"))
    query(pl.Int16).save("t")
    assert gb.table("t").collect()["n"].to_list() == [300, 2, 1]
    assert calls().total() == 3


@pytest.mark.parametrize("keep", [False, True])
@pytest.mark.parametrize("where", ["folder", "aws"])
def test_the_done_tasks_of_a_stage_that_changed_are_kept_only_if_asked(keep, where, request):
    def marked(mark):
        def function(n):
            return f"{mark}{n}" if n < 1 or mark == "new" else 1 / 0

        return cmr.from_items([0, 1]).map(function)

    if where == "aws":
        request.getfixturevalue("on_aws")
    cmr.configure(slots=1, keep_done_tasks=keep)
    failed(lambda: marked("old").write_text("out"))
    marked("new").write_text("out")
    lines = [
        line for part in sorted(Path("out").glob("part*")) for line in part.read_text().split()
    ]
    assert lines == ["old0" if keep else "new0", "new1"]


def test_a_job_that_is_not_there_is_refused():
    cmr.configure(resume="nothing")
    with pytest.raises(cmr.UsageError, match="no job 'nothing'"):
        cmr.from_items([1]).count()


def test_a_reduce_stage_that_is_unchanged_goes_on_from_the_old_shuffle():
    def total(key, values):
        yield key, sum(values) + int(Path("service").read_text())

    counts = cmr.from_items(["a", "b", "a"]).map_reduce(lambda word: [(word, 1)], total)
    failed(counts.collect)
    Path("service").write_text("0")
    assert sorted(counts.collect()) == [("a", 2), ("b", 1)]


def test_a_save_is_not_passed_over_once_something_has_been_appended():
    def run(added, divisor):
        return f"""
            gb.from_frame(pl.DataFrame({{"n": [1]}})).save("t", overwrite=True)
            gb.table("t").append(pl.DataFrame({{"n": [{added}]}}))
            print(gb.table("t").to_dataset().map(lambda row: row["n"] // {divisor}).collect())
        """

    (job,) = re.findall(r"--resume (\S+)", python(script(run(2, 0)), check=False).stderr)
    assert python(script(run(3, 1)), CMR_RESUME=job).stdout == "[1, 3]\n"
