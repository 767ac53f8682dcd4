import gzip
import os
from pathlib import Path

import polars as pl
import pytest

import cmr
import gridbatch_ops as gb
from cmr.client.session import session
from cmr.protocol import bookmarks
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
    assert "has yet to move the bookmark b" in command("destroy", "--yes", check=False).stderr
    os.remove("down")
    put("in/b.txt", "b")
    lines.write(Flaky())
    assert sorted(path.read_text() for path in Path().glob("committed-*")) == ["a", "b"]
    assert command("bookmarks").stdout.startswith("b  2 files, last moved")
    command("bookmarks", "--reset", "b")
    assert lines.count() == 2


def test_an_old_file_gives_its_columns_and_never_its_rows():
    table = gb.create_table("t", {"n": pl.Int64})
    new = gb.read_csv("in", bookmark="b", skip_damaged_files=True).select(pl.col("n") + 1)
    put("in/day=1/a.csv", "n\n1\n")
    for _ in range(2):
        table.append(new.checkpoint("new"))
    put("in/day=2/empty.csv", "")
    assert new.collect().schema == {"n": pl.Int64}
    put("in/day=3/a.csv", "n\n2\n")
    put("in/day=3/cut.csv.gz", gzip.compress(b"n\n3\n")[:-9])
    table.append(new)
    assert (new.count(), loaded()) == (0, [2, 3])


def test_a_token_that_is_used_meanwhile_leaves_the_files_new():
    put("in/a.csv", "n\n1\n")
    cmr.configure(slots=0)
    job = load(token="monday", wait=False).cancel()
    gb.table("t").append(pl.DataFrame({"n": [2]}), token="monday")
    cmr.configure(slots=2)
    with pytest.raises(cmr.JobFailedError, match="under the token 'monday'"):
        job.resume().wait()
    load(token="tuesday")
    assert loaded() == [1, 2]


def test_a_load_sees_the_rows_and_token_of_the_job_that_it_finishes():
    def claimed(text, **options):
        put(f"in/{len(text)}.csv", text)
        cmr.configure(slots=0)
        job = table.append(new, wait=False, **options).cancel()
        cmr.configure(slots=2)
        session().call(bookmarks.claim, "b", session().call(bookmarks.get, "b").job, job.id)

    table, new = gb.create_table("t", {"n": pl.Int64}), gb.read_csv("in", bookmark="b")
    claimed("n\n1\n", token="monday")
    put("in/late.csv", "n\n2\n")
    assert table.append(new, token="monday") is None
    claimed("n\n33\n")
    put("in/later.csv", "n\n33\n4\n")
    table.append(new.join(table, on="n", how="anti"))
    assert loaded() == [1, 2, 4, 33]


def test_a_resumed_script_keeps_what_it_had_loaded():
    def run(step):
        cmr.read_text("in", bookmark="b").write_text("stage", overwrite=True)
        return cmr.read_text("stage").map(step).collect()

    put("in/a.txt", "1")
    with pytest.raises(cmr.JobFailedError):
        run(lambda line: 1 / 0)
    cmr.client.resuming.earlier_jobs.clear()  # As in a new script.
    cmr.configure(resume=cmr.last_job().id)
    assert run(int) == [1]


def test_a_checkpoint_does_not_hide_a_head():
    put("in/a.txt", "1\n2")
    first = cmr.read_text("in", bookmark="b").head(1).checkpoint("first")
    first.collect()
    with pytest.raises(cmr.UsageError, match="head would leave"):
        first.write_text("out")
