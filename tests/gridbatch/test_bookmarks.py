import os
from pathlib import Path

import polars as pl
import pytest

import cmr
import gridbatch_ops as gb
from tests.conftest import command
from tests.formats.direct import put


def loaded():
    return sorted(pl.read_parquet(gb.table("t").files)["n"])


def load(folder="in", **options):
    new = gb.read_csv(folder, bookmark="nightly").filter(pl.col("n") > 0)
    return gb.create_table("t", {"n": pl.Int64}, exist_ok=True).append(new, **options)


@pytest.mark.parametrize("place", ["folder", "s3"])
def test_each_file_is_loaded_once(place, request):
    folder = "in" if place == "folder" else request.getfixturevalue("aws_bucket")
    put(f"{folder}/b.csv", "n\n1\n")
    load(folder)
    put(f"{folder}/b.csv", "n\n1\n")  # As a sync does.
    load(folder)
    put(f"{folder}/a.csv", "n\n2\n")
    assert gb.read_csv(folder, bookmark="nightly").collect().rows() == [(2,)]
    load(folder)
    put(f"{folder}/b.csv", "n\n3\n")
    load(folder)
    assert loaded() == [1, 2, 3]
    assert gb.read_csv(folder, bookmark="nightly").collect().schema == {"n": pl.Int64}


def test_no_file_at_all_is_an_empty_input():
    put("in/a.csv", "n\n1\n")
    load()
    os.remove("in/a.csv")
    load()
    gb.table("t").merge(gb.read_parquet("in", bookmark="other").unique("n"), on="n")
    assert cmr.read_text("in", bookmark="lines").collect() == []
    assert loaded() == [1]


def test_a_job_that_fails_or_loses_moves_nothing():
    put("in/a.txt", "1\n")
    lines = cmr.read_text("in", bookmark="b")
    with pytest.raises(cmr.JobFailedError):
        lines.map(lambda line: 1 / 0).write_text("out")
    with pytest.raises(cmr.UsageError, match="head would leave"):
        lines.head(1).write_text("out")
    cmr.configure(slots=0)
    slow = lines.write_text("late", wait=False).cancel()
    cmr.configure(slots=2)
    lines.write_text("out")
    with pytest.raises(cmr.JobFailedError, match="has been moved or reset"):
        slow.resume().wait()
    assert (cmr.read_text("out").collect(), lines.count()) == (["1"], 0)
    assert not list(Path("late").glob("part-*"))


def test_a_commit_that_was_refused_gives_its_files_back():
    put("in/a.csv", "n\n1\n")
    cmr.configure(slots=0)
    job = load(wait=False).cancel()
    gb.drop_table("t")
    cmr.configure(slots=2)
    with pytest.raises(cmr.JobFailedError, match="has been dropped"):
        job.resume().wait()
    load()
    assert loaded() == [1]


class Flaky(cmr.Sink):
    """Its commit is made, and then reports a failure."""

    def write(self, batches, attempt):
        return [line for batch in batches for line in batch]

    def commit(self, files, job):
        Path(f"committed-{job}").write_text("".join(files))
        if Path("down").exists():
            raise cmr.errors.AccessError("The reply was lost.")


def test_the_next_run_finishes_a_commit_that_was_begun_and_the_command_resets():
    put("in/a.txt", "a")
    put("down", "")
    lines = cmr.read_text("in", bookmark="b")
    with pytest.raises(cmr.JobFailedError):
        lines.write(Flaky())
    with pytest.raises(cmr.UsageError, match="bookmarks --release b"):
        lines.write(Flaky())
    os.remove("down")
    put("in/b.txt", "b")
    lines.write(Flaky())
    assert sorted(path.read_text() for path in Path().glob("committed-*")) == ["a", "b"]
    assert command("bookmarks").stdout.startswith("b  2 files, last moved")
    command("bookmarks", "--reset", "b")
    assert lines.count() == 2
