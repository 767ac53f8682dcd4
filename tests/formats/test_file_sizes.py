"""How many files a writer makes: limits, small outputs, and `single_file`."""

import csv
import gzip
import io
import os
from pathlib import Path
from random import Random

import duckdb
import polars as pl
import pyarrow.parquet as pq
import pytest
from polars.testing import assert_frame_equal

import cmr
import gridbatch_ops as gb
from cmr.connectors import single_file
from cmr.connectors.single_file import SingleFileWriter
from cmr.formats import table_writing
from cmr.formats.table_writing import csv_format, parquet_bytes, parquet_format
from cmr.formats.writing import Layout, text_format
from cmr.protocol.records import File
from cmr.services.interfaces import Span
from cmr.services.routing import RoutingStore, absolute
from tests.formats.direct import Direct, put

random, store = Random(0), RoutingStore()
ROWS = pl.DataFrame({"n": range(2000), 'a,"\nb': [random.randbytes(9).hex() for _ in range(2000)]})


def pieces(format, batch, **limits):
    return list(format._replace(layout=Layout(**limits)).step(iter([batch]), Direct().task()))


@pytest.mark.parametrize("format", [parquet_format(), csv_format("gzip"), text_format()])
def test_no_file_is_past_a_limit_and_few_are_far_below_it(format):
    batch = ROWS.to_series(1).to_list() if format.suffix == ".txt" else ROWS
    assert [piece.rows for piece in pieces(format, batch, max_rows=900)] == [900, 900, 200]
    found = pieces(format, batch, max_bytes=8000)
    sizes = [len(piece.data) for piece in found]
    assert sum(piece.rows for piece in found) == 2000
    assert 4000 < sum(sizes) / len(sizes) <= max(sizes) <= 8000
    assert [piece.rows for piece in pieces(format, batch[:2], max_bytes=1)] == [1, 1]


def test_a_small_output_is_one_file_unless_a_limit_says_otherwise():
    cmr.configure(split_bytes=20_000)
    gb.from_frame(ROWS).write_csv("one", compression="gzip")
    (file,) = Path("one").glob("part-*")
    assert gzip.decompress(file.read_bytes()).decode() == ROWS.write_csv()
    gb.from_frame(ROWS).write_parquet("several", max_rows_per_file=1999)
    assert len(list(Path("several").glob("part-*"))) > 1


def test_joined_lines_keep_a_byte_order_mark_that_is_data():
    format, records = text_format(), ["\ufeffa", "\ufeffb"]
    files = (piece.data for piece in pieces(format, records, max_rows=1))
    assert Direct().lines(put("joined", b"".join(format.join(files)))) == records


def test_joined_parquet_is_read_everywhere(monkeypatch):
    monkeypatch.setattr(table_writing, "_SMALL_FILE_BYTES", 5000)
    frame = ROWS.with_columns(
        few=pl.col("n").mod(3).cast(pl.String).cast(pl.Categorical),
        nested=pl.struct(items=pl.concat_list("n", "n")),
    )
    parts = [frame[:0], frame[:1], frame[1:3], frame[3:900], frame[900:]]
    put("x.parquet", b"".join(parquet_format().join(map(parquet_bytes, parts))))
    assert pq.read_metadata("x.parquet").num_row_groups == 3
    assert_frame_equal(Direct().parquet("x.parquet"), frame)
    assert pq.read_table("x.parquet").to_pylist() == frame.to_dicts()
    assert duckdb.sql("from 'x.parquet' where n > 950").fetchall() == frame[951:].rows()
    assert pq.read_table(io.BytesIO(b"".join(parquet_format().join(iter([]))))).num_rows == 0


def test_a_single_csv_file_has_one_header_and_no_formula(root, capfd):
    texts = ["=1+1", "+1", "-x", "@a", "\t=1", "\uff1d1", "a=b", None]
    frame = pl.DataFrame({"=h": texts, "'=h": -1}).with_columns(e=pl.lit("=e", pl.Enum(["=e"])))
    cmr.configure(split_bytes=50)
    job = gb.from_frame(frame).write_csv(f"{root}/x.csv.gz", single_file=True)
    text = gzip.decompress(store.get(Span(f"{root}/x.csv.gz"))).decode()
    safe = [f"'{text}" for text in texts[:6]] + ["a=b", ""]
    wanted = [["'=h", "'=h", "e"], *([text, "-1", "'=e"] for text in safe)]
    assert list(csv.reader(io.StringIO(text))) == wanted
    assert (job.metrics["escaped_formulas"], len(list(store.walk(root)))) == (15, 1)
    assert "before 15 cells" in capfd.readouterr().err


def test_one_option_turns_escaping_off_or_on():
    table = gb.from_frame(pl.DataFrame({"a": ["=1"]}))
    table.write_csv("exact.csv", single_file=True, escape_formulas=False)
    table.write_csv("safe", escape_formulas=True)
    assert Path("exact.csv").read_text() == "a\n=1\n"
    assert next(Path("safe").glob("part-*")).read_text() == "a\n'=1\n"
    assert pieces(csv_format(), pl.DataFrame({"a": ["=1"]}))[0].data == b"a\n=1\n"


@pytest.mark.parametrize(
    ("path", "options", "cause"),
    [
        ("there/x.csv", {}, "exists"),
        ("there", {"overwrite": True}, "is a folder"),
        ("x.csv.gz", {"compression": "xz"}, "named as gzip"),
        ("x.zip", {}, "named as zip"),
    ],
)
def test_a_single_file_is_refused_where_it_cannot_go(path, options, cause):
    put("there/x.csv", "mine")
    with pytest.raises(cmr.UsageError, match=cause):
        gb.from_frame(ROWS).write_csv(path, single_file=True, **options)


def prepared(text, staged):
    writer = SingleFileWriter(absolute("x.txt"), text_format(), overwrite=True)
    files = [File("", absolute(put("piece", text)), len(text), 1)] * 2
    return writer, writer._prepare(store, files, staged)


def test_a_large_single_file_is_streamed_and_keeps_the_old_ones_permissions(root, monkeypatch):
    monkeypatch.setattr(single_file, "_IN_MEMORY_BYTES", 0)
    os.chmod(put("x.txt", "old"), 0o600)
    writer, move = prepared("new\n", f"{root}/staged")
    for _ in range(2):
        writer._copy(store, move, "job")
    assert (Path("x.txt").read_text(), os.stat("x.txt").st_mode & 0o777) == ("new\n" * 2, 0o600)


def test_a_zombie_cannot_replace_its_successors_file(monkeypatch):
    writer, stale = prepared("stale\n", absolute("first"))
    sync = store.sync

    def overtake(urls):
        monkeypatch.setattr(store, "sync", sync)
        store.delete([stale.staged])
        writer._copy(store, prepared("new\n", absolute("second"))[1], "successor")

    monkeypatch.setattr(store, "sync", overtake)
    with pytest.raises(cmr.DataError):
        writer._copy(store, stale, "zombie")
    assert Path("x.txt").read_text() == "new\n" * 2


def test_tasks_share_files_up_to_a_limit_of_rows():
    cmr.from_items(range(5)).write_text("out", max_rows_per_file=2)
    assert [part.read_text() for part in sorted(Path("out").glob("part-*"))] == [
        "0\n1\n",
        "2\n3\n",
        "4\n",
    ]
