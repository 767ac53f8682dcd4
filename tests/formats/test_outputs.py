"""Output folders: what they may replace, who can open them, and what a failure leaves."""

import errno
import os
import subprocess
from pathlib import Path

import duckdb
import pandas as pd
import polars as pl
import pyarrow.parquet as pq
import pytest

import cmr
import gridbatch_ops as gb
from cmr.client.session import close_sessions, session
from cmr.connectors.destinations import Destination
from cmr.protocol.records import File
from tests.conftest import python, script

ROWS = pl.DataFrame({"day": ["a", "b"], "n": [1, 2]})


def nothing():
    return gb.from_frame(ROWS).filter(pl.col("n") < 0).map(lambda row: row)


def heights(folder):
    return {
        pl.read_parquet(f"{folder}/").height,
        len(pd.read_parquet(folder)),
        pq.read_table(folder).num_rows,
        len(duckdb.sql(f"from '{folder}/**/*.parquet'").fetchall()),
        gb.read_parquet(folder).count(),
    }


def test_a_folder_opens_everywhere_also_with_no_rows():
    nothing().write_parquet("out")
    assert (heights("out"), gb.read_parquet("out").collect().columns) == ({0}, [])
    gb.from_frame(ROWS).write_parquet("out", overwrite=True)
    assert heights("out") == {2}
    nothing().write_parquet("out", overwrite=True)
    assert (heights("out"), pl.read_parquet("out/").schema) == ({0}, ROWS.schema)
    gb.from_frame(ROWS).write_csv("csv")
    gb.from_frame(ROWS).write_jsonl("json")
    assert pl.scan_csv("csv/").collect().equals(ROWS)
    assert pl.scan_ndjson("json/").collect().equals(ROWS)


@pytest.mark.parametrize("prefix", ["night=", "2027-01-0"])
def test_empty_nights_do_not_spoil_a_lake(prefix):
    for night, table in enumerate([nothing(), gb.from_frame(ROWS), nothing()], 1):
        table.write_parquet(f"lake/{prefix}{night}")
    assert (heights("lake"), heights(f"lake/{prefix}3")) == ({2}, {0})
    assert pq.read_table("lake")["n"].to_pylist() == [1, 2]


@pytest.mark.parametrize(
    ("theirs", "target", "cause"),
    [
        ("out/day=a/x.parquet", "out", "day=a/x.parquet"),
        ("out/data.parquet", "out", "data.parquet"),
        ("out/000000_0", "out", "000000_0"),
        ("out/_delta_log/0.json", "out", "Delta"),
        ("out/_delta_log/0.json", "out/day=a", "Delta"),
        ("out/.hoodie/hoodie.properties", "out", "Hudi"),
        ("out/metadata/v1.metadata.json", "out/data", "Iceberg"),
    ],
)
def test_overwrite_refuses_to_mix_with_what_it_would_not_replace(theirs, target, cause):
    Path(theirs).parent.mkdir(parents=True)
    Path(theirs).write_text("theirs")
    with pytest.raises(cmr.UsageError, match=cause):
        gb.from_frame(ROWS).write_parquet(target, overwrite=True)
    assert [str(path) for path in Path("out").rglob("*") if path.is_file()] == [theirs]


def test_a_full_disk_leaves_the_old_output_as_it_was_and_is_named(monkeypatch, tmp_path):
    def second_is_too_much(source, target):
        if source.endswith("second"):
            raise OSError(errno.ENOSPC, "No space left on device", source)
        Path(target).write_text("new\n")

    cmr.from_items(["old"]).write_text("out")
    before = sorted(os.listdir("out"))
    for name in ("first", "second"):
        Path(name).write_text("new\n")
    files = [File("", str(tmp_path / name), 4, 1) for name in ("first", "second")]
    destination, job = Destination(str(tmp_path / "out"), ".txt", True), "270101-000000-" + "a" * 10
    publication = destination.prepare(session(), job, files, str(tmp_path / "marker"))
    with monkeypatch.context() as patch:
        patch.setattr(os, "link", second_is_too_much)
        patch.setattr("shutil.copyfile", second_is_too_much)
        with pytest.raises(cmr.ServiceError, match=f"^{tmp_path}/out/: No space left"):
            destination.copy(session().store, publication)
    assert sorted(os.listdir("out")) == before
    assert cmr.read_text("out").collect() == ["old"]


def test_files_are_synced_before_their_commit_and_before_the_old_ones_go(tmp_path):
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text(f"""
import os
def noting(name, path_of):
    real = getattr(os, name)
    def call(subject, **options):
        status = path_of(subject, **options)
        real(subject, **options)
        with open({str(tmp_path / "calls")!r}, "a") as calls:
            calls.write(f"{{name}} {{status.st_ino}}\\n")
    setattr(os, name, call)
noting("fsync", os.fstat)
noting("unlink", os.lstat)
""")
    cmr.from_items(["old"]).write_text("out")
    (old,) = Path("out").glob("part-*")
    os.link(old, "kept")
    code = """
        cmr.from_items(["new"]).write_text("out", overwrite=True)
        gb.from_frame(pl.DataFrame({"n": [1]})).save("t")
        gb.table("t").append(pl.DataFrame({"n": [2]}))
    """
    python(script(code), PYTHONPATH="site")
    calls = Path("calls").read_text().splitlines()
    before_the_old_went = calls[: calls.index(f"unlink {Path('kept').stat().st_ino}")]
    for path in (Path("out"), *Path("out").glob("part-*")):
        assert f"fsync {path.stat().st_ino}" in before_the_old_went
    for path in Path(".cmr/tables").rglob("*"):
        assert f"fsync {path.stat().st_ino}" in calls


@pytest.mark.parametrize("action", ["collect", "write", "save"])
def test_a_file_that_lost_power_cut_short_is_noticed(action, workspace):
    def cut_others_short(row):
        if row["n"] == 2:
            for pattern in ("scratch/*/*/staged-*", "jobs/*/collected/*", "tables/*/data/*"):
                for path in workspace.glob(pattern):
                    os.truncate(path, 0)
        return row

    cmr.configure(slots=1, split_bytes=1)
    table = gb.from_frame(ROWS).map(cut_others_short, schema=ROWS.schema)
    run = {"collect": table.collect, "write": lambda: table.write_csv("out")}
    with pytest.raises(cmr.Error, match="has 0 bytes where"):
        run.get(action, lambda: table.save("t"))()
    assert (gb.tables(), list(Path("out").glob("*"))) == ([], [])


@pytest.mark.parametrize("place", [".cmr", "."])
def test_a_workspace_is_hidden_from_other_users_and_from_git(place):
    subprocess.run(["git", "init", "-q"], check=True)
    Path("mine.txt").write_text("private\n")
    mode = Path().stat().st_mode
    cmr.configure(workspace=place)
    gb.from_dataset(cmr.read_text("mine.txt").map(lambda line: {"line": line})).save("t")
    close_sessions(keep_processes=True)
    status = subprocess.run(["git", "status", "--short"], capture_output=True, text=True)
    assert (status.stdout, Path().stat().st_mode) == ("?? mine.txt\n", mode)
    closed = [".cmr"] if place == ".cmr" else ["jobs", "scratch", "tables", "workspace.sqlite"]
    assert {Path(name).stat().st_mode & 0o077 for name in closed} == {0}


def test_what_a_function_prints_reaches_the_terminal_harmless(capfd):
    cmr.from_items(["\x1b]0;title\x07"]).map(print).count()
    assert "\\x1b]0;title\\x07" in capfd.readouterr().err
