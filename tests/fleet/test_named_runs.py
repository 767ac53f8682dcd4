"""A named rerun reuses a job only if that is the same job, and its output is still there."""

import shutil
from pathlib import Path

import polars as pl
import pytest

import cmr
import gridbatch_ops as gb
from cmr.client import naming
from tests.conftest import python, script


def rerun(action, *arguments):
    cmr.configure(name="nightly")
    naming._runs.clear()
    naming._appends.clear()
    return action(*arguments)


def frame(*numbers):
    return gb.from_frame(pl.DataFrame({"n": numbers}))


def with_a_class(day):
    class Rule:
        factor = day

    return cmr.from_items([1]).map(lambda n: n * Rule.factor).collect()


@pytest.mark.parametrize(
    "job",
    [
        lambda day: cmr.read_text(f"{day}.txt").collect(),
        lambda day: cmr.read_text("1.txt", errors=["replace", "ignore"][day - 1]).collect(),
        lambda day: cmr.from_items([{day}]).collect(),
        lambda day: cmr.from_items([1, 2]).head(day).collect(),
        lambda day: cmr.from_items([1]).map(lambda n, by={"day": [day]}: n).collect(),
        lambda day: cmr.from_items([1]).map(lambda _, f=cmr.per_process(lambda: day): f()).count(),  # noqa: B008
        with_a_class,
        lambda day: getattr(cmr.from_items([1]), ["count", "collect"][day - 1])(),
        lambda day: frame(day).count(),
        lambda day: frame(1, 2).filter(pl.col("n") == day).count(),
        lambda day: frame(1, 2).sort("n", descending=day == 2).collect().rows(),
        lambda day: frame(1).write_csv("out", separator=",;"[day - 1], overwrite=True).id,
        lambda day: frame(1).distribute("n", chunks=day).save("t", overwrite=True).id,
        lambda day: gb.read_csv("1.txt", has_header=day == 1).count(),
    ],
)
def test_the_same_plan_is_reused_and_any_other_is_refused(job, capsys):
    for day in "12":
        Path(f"{day}.txt").write_text(f"n\n{day}\n")
    assert rerun(job, 1) == rerun(job, 1)
    assert capsys.readouterr().err.count("Reusing its result") == 1
    with pytest.raises(cmr.UsageError, match="had other steps"):
        rerun(job, 2)


def test_a_plan_is_recognised_in_another_process():
    name = script("""
        import dataclasses, enum, functools, re, typing
        import numpy as np
        import pydantic

        class Colour(enum.Enum):
            RED = 1

        @dataclasses.dataclass(frozen=True)
        class Point:
            x: int = 0

        class Row(pydantic.BaseModel):
            word: str
            tags: set[str] = {"a", "b", "c"}

        @functools.cache
        def depth(n):
            return n and depth(n - 1)

        held = ({*"abcdefgh"}, re.compile("a"), Colour.RED, np.arange(3), Row(word="w"), depth)
        model = cmr.per_process(lambda: pl.DataFrame({"n": [1]}))
        items = cmr.from_items([Point(1), frozenset("abcdefgh")])
        print(items.map(lambda _: held and model and os.urandom(4).hex()).collect())
        table = gb.from_frame(pl.DataFrame({"w": ["a"]})).map(lambda r: {"n": len(held)})
        print(table.group_by(pl.col("n") + 1).agg(pl.len()).collect().rows())
    """)
    first, second = (python(name, CMR_NAME="n", PYTHONHASHSEED=seed) for seed in (1, 2))
    assert first.stdout == second.stdout
    assert second.stderr.count("Reusing") == 2


def test_reuse_says_when_the_input_has_changed(capsys):
    def job():
        return gb.read_csv("in.csv").sort("n").collect()["n"].to_list()

    Path("in.csv").write_text("n\n2\n1\n")
    assert rerun(job) == rerun(job) == [1, 2]
    assert "input has changed" not in capsys.readouterr().err
    Path("in.csv").write_text("n\n" + "7\n" * 500_000)  # So that its plan has more stages.
    assert rerun(job) == [1, 2]
    assert "input has changed" in capsys.readouterr().err


@pytest.mark.parametrize(
    "loss",
    [
        lambda: shutil.rmtree("out"),
        lambda: next(Path("out").glob("part-*")).unlink(),
        lambda: frame(9).write_parquet("out", overwrite=True),
        lambda: gb.drop_table("t"),
        lambda: frame(9).save("t", overwrite=True),
    ],
)
def test_an_output_that_is_gone_is_made_again(loss, capsys):
    def run():
        frame(1).write_parquet("out", overwrite=True)
        frame(1).save("t", overwrite=True)
        gb.table("t").append(frame(2))

    rerun(run)
    cmr.configure(name=None)
    loss()
    for redone in (True, False):
        capsys.readouterr()
        rerun(run)
        assert ("Running it again" in capsys.readouterr().err) == redone
    cmr.configure(name=None)
    assert gb.read_parquet("out").collect().rows() == [(1,)]
    assert gb.table("t").collect().rows() == [(1,), (2,)]


def test_a_run_may_replace_its_own_output_and_others_may_add_to_its_table(capsys):
    def run():
        for number in (1, 2):
            frame(number).write_parquet("out", overwrite=True)
        gb.table("t").append(frame(1, 2))

    gb.create_table("t", {"n": pl.Int64})
    rerun(run)
    cmr.configure(name=None)
    gb.table("t").filter(pl.col("n") > 1).save("t", overwrite=True)
    rerun(run)
    assert capsys.readouterr().err.count("Reusing") == 3
    assert gb.table("t").preview().rows() == [(2,)]


def test_a_frame_is_appended_once_in_a_run():
    def run(number):
        for _ in range(2):
            gb.table("t").append(pl.DataFrame({"n": [number]}))

    gb.create_table("t", {"n": pl.Int64})
    rerun(run, 1)
    rerun(run, 1)
    with pytest.raises(cmr.UsageError, match="other rows"):
        rerun(run, 2)
    assert len(gb.table("t").files) == 2


def test_the_jobs_that_read_a_redone_output_are_redone():
    def run():
        cmr.read_text("in.txt").write_text("middle", overwrite=True)
        return cmr.read_text("middle").collect()

    for text in "12":
        Path("in.txt").write_text(text)
        shutil.rmtree("middle", ignore_errors=True)
        assert rerun(run) == rerun(run) == [text]


def test_a_redo_is_refused_where_it_would_not_give_the_same():
    def twice():
        gb.save({"t": gb.table("t").with_columns(pl.col("n") + 1), "u": frame(0)}, overwrite=True)

    def too_late():
        gb.table("t").write_csv("before")
        gb.table("t").append(frame(5))

    frame(1).save("t")
    rerun(twice)
    gb.drop_table("u")
    with pytest.raises(cmr.UsageError, match="would get it twice"):
        rerun(twice)
    cmr.configure(workspace="other", name=None)
    frame(1).save("t")
    rerun(too_late)
    shutil.rmtree("before")
    with pytest.raises(cmr.UsageError, match="later step"):
        rerun(too_late)
