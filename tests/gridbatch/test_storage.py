import datetime as dt
import json
import os
import shutil
import signal
import zlib
from collections import Counter
from pathlib import Path

import duckdb
import polars as pl
import pytest

import cmr
import gridbatch_ops as gb
from gridbatch_ops.operators import saving
from tests.conftest import command, python, until
from tests.gridbatch.tables import numbers


def frame(*values):
    return pl.DataFrame({"n": values}, {"n": pl.Int64})


def stored(name):
    return sorted(gb.table(name).collect()["n"])


def data_files(workspace, name):
    return sorted(map(str, (workspace / "tables" / name / "data").iterdir()))


def test_a_saved_table_keeps_its_order_and_duckdb_reads_it():
    numbers(100, 30, 0, 30).save("t")
    table = gb.table("t")
    assert table.collect()["n"].to_list() == list(range(100))
    assert table.index is None
    assert duckdb.read_parquet(table.files).sum("n").fetchall() == [(4950,)]


def test_overwrite_is_asked_for_and_a_reader_keeps_its_version(workspace):
    numbers(3).save("t")
    before = gb.table("t")
    with pytest.raises(cmr.UsageError, match="overwrite=True"):
        numbers(1).save("t")
    with pytest.raises(cmr.JobFailedError):
        numbers(1).map(lambda r: 1 / 0).save("t", overwrite=True)
    gb.table("t").filter(pl.col("n") > 0).save("t", overwrite=True)
    command("gc")
    assert (before.count(), stored("t")) == (3, [1, 2])

    command("gc", "--older-than-days", 0)
    assert data_files(workspace, "t") == gb.table("t").files
    with pytest.raises(cmr.UsageError, match="removed by gc"):
        before.count()


def test_a_job_keeps_the_version_that_it_reads_through_a_drop(workspace):
    numbers(3).save("t")
    cmr.configure(slots=0)
    job = gb.table("t").save("copy", wait=False).cancel()
    gb.drop_table("t")
    cmr.configure(slots=2)
    job.resume().wait()
    assert stored("copy") == [0, 1, 2]
    command("gc")
    assert data_files(workspace, "t") == []
    assert gb.create_table("t", {"n": int}).version == 3


def test_appends_keep_the_index_and_a_token_counts_once():
    def by_checksum(key, chunks):
        return zlib.crc32(str(key).encode()) % chunks

    numbers(10).distribute("n", 4, by_checksum).save("t")
    table = gb.table("t")
    table.append(frame(1, 20).cast(pl.Int32), token="a")
    table.append(frame(99), token="a")
    table.append(numbers(3, 1), token="b")
    table.append(numbers(3, 1), token="b")
    assert table.count() == 15
    counts = table.group_by("n").agg(pl.len()).filter(pl.col("len") > 1)
    assert sorted(counts.collect().rows()) == [(0, 2), (1, 3), (2, 2)]
    assert cmr.last_job().metrics["shuffle_bytes"] == 0
    other = numbers(5).distribute("n", like=table)
    assert "nothing moves" in other.join(table).explain()
    assert other.join(table).count() == 9


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (pl.DataFrame({"m": [1]}), "has the columns"),
        (pl.DataFrame({"n": [1], "m": [1]}), "has the columns"),
        (pl.DataFrame({"n": [1.5]}), "cannot hold 1.5"),
    ],
)
def test_rows_that_do_not_fit_append_nothing(rows, message):
    table = gb.create_table("t", {"n": pl.Int64}, by="n", chunks=2)
    for given in (rows, gb.from_frame(rows)):
        with pytest.raises(cmr.Error, match=message):
            table.append(given)
    assert gb.table("t").version == 1


def test_create_table_checks_what_exists():
    gb.create_table("t", {"n": pl.Int64}, by="n", chunks=2).append(frame(1))
    assert gb.create_table("t", {"n": pl.Int64}, by="n", exist_ok=True).count() == 1
    with pytest.raises(cmr.UsageError, match="another schema"):
        gb.create_table("t", {"n": pl.String}, by="n", exist_ok=True)
    with pytest.raises(cmr.UsageError, match="name"):
        gb.create_table("../t", {"n": pl.Int64})


@pytest.mark.parametrize("partitioner", [gb.everywhere, lambda key, chunks: [key % chunks, 0]])
def test_copies_are_placement_only(partitioner):
    numbers(10).distribute("n", 4, partitioner).save("t")
    table = gb.table("t")
    assert table.count() == 10
    assert numbers(20, 5).join(table, on="n").count() == 10
    assert numbers(2).cartesian(table).count() == 20


@pytest.mark.parametrize("index", [{}, {"by": "n", "chunks": 2}])
def test_compaction_keeps_the_rows_and_their_order(index):
    table = gb.create_table("t", {"n": pl.Int64}, **index)
    for n in range(6):
        table.append(frame(n, 10 - n))
    before = table.collect()
    table.compact()
    assert len(table.files) == index.get("chunks", 1)
    assert table.collect().equals(before)
    assert table.compact() is None


def test_tables_on_aws_are_read_from_the_workers_cache(on_aws):
    cmr.configure(slots=1)
    numbers(100, 50).distribute("n", 2).save("t")
    gb.table("t").append(frame(7))
    assert gb.table("t").count() == gb.table("t").count() == 101
    metrics = cmr.last_job().metrics
    assert metrics["cache_hit_bytes"] > 0 == metrics["cache_miss_bytes"]


def test_the_gridbatch_command():
    def gridbatch(*args, **options):
        return python("-c", "from gridbatch_ops.cli import main; main()", *args, **options)

    table = gb.create_table("Scans", {"n": pl.Int64})
    table.append(frame(1))
    table.append(frame(2))
    assert "2 files, now 1" in gridbatch("compact", "Scans").stdout
    (listed,) = json.loads(gridbatch("tables", "--json").stdout)
    assert (listed["name"], listed["rows"], listed["schema"]) == ("Scans", 2, {"n": "Int64"})
    assert "n: Int64" in gridbatch("show", "Scans").stdout
    gridbatch("drop", "Scans")
    assert "no table 'Scans'" in gridbatch("show", "Scans", check=False).stderr


WRITER = """
import sys, polars as pl, gridbatch_ops as gb
table, writer = gb.table("t"), int(sys.argv[1])
for batch in range(writer * 100, writer * 100 + 12):
    table.append(pl.DataFrame({"n": range(9), "batch": batch}).cast(pl.Int64))
    with open(f"acknowledged-{writer}", "a") as log:
        log.write(f"{batch}\\n")
"""


def test_eight_writers_a_reader_and_a_compaction_while_some_are_killed(spawn):
    gb.create_table("t", {"n": pl.Int64, "batch": pl.Int64}, by="n", chunks=3)
    writers = [spawn("-c", WRITER, number) for number in range(8)]
    doomed = {0, 3, 6}

    def whole_batches():
        sizes = Counter(gb.table("t").collect()["batch"])
        assert set(sizes.values()) <= {9}
        return set(sizes)

    def strike():
        for number in [n for n in doomed if Path(f"acknowledged-{n}").exists()]:
            writers[number].kill()
            doomed.remove(number)
        return not doomed

    until(strike)
    while any(writer.poll() is None for writer in writers):
        whole_batches()
        gb.table("t").compact()
    acknowledged = {
        int(n) for log in Path().glob("acknowledged-*") for n in log.read_text().split()
    }
    assert Counter(writer.returncode for writer in writers) == {0: 5, -signal.SIGKILL: 3}
    assert len(acknowledged) >= 5 * 12
    assert acknowledged <= whole_batches()
    assert len(whole_batches() - acknowledged) <= 3


def test_a_workspace_of_format_1_opens_whole(workspace):
    shutil.unpack_archive(Path(__file__).with_name("released") / "format-1.zip", workspace)
    days = [dt.date(2024, 1, n) for n in range(1, 7)]
    rows = pl.DataFrame({"barcode": list("abcdef"), "day": days, "grams": [[n] for n in range(6)]})
    table = gb.table("Scans")
    table.append(rows, token="first")
    assert table.collect().sort("barcode").rows() == rows.rows()
    # Rows that today's hash places must meet those that the released one placed.
    table.append(rows)
    assert table.group_by("barcode", "day").agg(pl.len()).collect()["len"].to_list() == [2] * 6
    assert cmr.last_job().metrics["shuffle_bytes"] == 0


def test_large_pieces_go_straight_to_their_chunks(monkeypatch):
    cmr.configure(split_bytes=20_000)
    rows = gb.from_frame(pl.DataFrame({"k": [n % 97 for n in range(5000)], "n": range(5000)}))
    assert rows.distribute("k", 3).save("shuffled").metrics["shuffle_bytes"] > 0
    monkeypatch.setattr(saving, "_WORTH_A_FILE_BYTES", 1000)
    assert rows.distribute("k", 3).save("direct").metrics["shuffle_bytes"] == 0
    assert gb.table("direct").collect().equals(gb.table("shuffled").collect())
    assert gb.table("direct").append(rows).metrics["shuffle_bytes"] == 0
    assert gb.table("direct").join(gb.table("shuffled"), how="semi").count() == 10_000
    both = gb.save({"by_k": rows.distribute("k", 3), "by_n": rows.distribute("n", 2)})
    assert both.metrics["shuffle_bytes"] == 0
    assert gb.table("by_k").collect().equals(gb.table("shuffled").collect())
    by_k = rows.distribute("k", 3)
    gb.save({"shared": by_k, "counts": by_k.group_by("k").agg(pl.len())})
    assert gb.table("shared").collect().equals(gb.table("shuffled").collect())
    assert gb.table("counts").count() == 97


def test_gc_leaves_the_users_own_files_in_a_workspace(workspace):
    gb.from_frame(pl.DataFrame({"n": [1]})).save("t")
    folders = ["jobs/etl", "scratch/2019", "tables/sales", "tables/sales/data", "tables/t/data"]
    theirs = [Path(workspace, folder, "2019.csv") for folder in folders]
    orphan = Path(workspace, "scratch/190101-000000-0123456789/programs")
    for file in (*theirs, orphan):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("data")
        os.utime(file, (0, 0))
    command("gc", "--older-than-days", 0)
    assert [file for file in (*theirs, orphan) if file.exists()] == theirs
    assert not Path(workspace, "tables/sales/manifests").exists()


def test_a_table_saved_over_itself_keeps_appends_and_tokens_or_says_why_not():
    def rows(*numbers):
        return pl.DataFrame({"n": numbers})

    gb.create_table("t", {"n": pl.Int64}, by="n").append(rows(1, 2), token="monday")
    begun = gb.table("t").filter(pl.col("n") != 2)
    gb.table("t").append(rows(3), token="tuesday")
    with pytest.raises(cmr.JobFailedError, match=r"Conflict.*schema or index"):
        begun.with_columns(m=1).save("t", overwrite=True)
    begun.save("t", overwrite=True)
    for token in ("monday", "tuesday"):
        gb.table("t").append(rows(9), token=token)
    with pytest.raises(cmr.UsageError, match=r"Conflict.*version 2"):
        begun.save("t", overwrite=True)
    assert sorted(gb.table("t").collect()["n"]) == [1, 3]
    by_files = gb.read_parquet(gb.table("t").files).distribute(like=gb.table("t"))
    gb.table("t").append(rows(4), token="wednesday")
    by_files.save("t", overwrite=True)
    gb.table("t").append(rows(9), token="wednesday")
    assert sorted(gb.table("t").collect()["n"]) == [1, 3, 4]
