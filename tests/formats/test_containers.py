"""Compression and JSON as other systems write them, and paths as they spell them."""

import datetime as dt
import gzip
import io
import json
import tarfile
import zipfile
import zlib

import cramjam
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cmr
from cmr.connectors import files
from cmr.errors import DataError
from cmr.formats.json import framing as json_framing
from cmr.services.routing import absolute
from tests.formats.direct import Direct, put

LINES = [f"line {n}" for n in range(3000)]
DATA = "".join(f"{line}\n" for line in LINES).encode()


def hadoop(compress):
    def pack(data):
        blocks = (data[at : at + 9000] for at in range(0, len(data), 9000))
        return b"".join(
            len(block).to_bytes(4) + b"".join(len(c).to_bytes(4) + c for c in chunks)
            for block in blocks
            for chunks in [[bytes(compress(half)) for half in (block[:100], block[100:])]]
        )

    return pack


def zipped(data, *names):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name in ("a/", "a/data", "__MACOSX/a/._data", *names):
            archive.writestr(name, b"" if name.endswith("/") else data)
    return buffer.getvalue()


PACKERS = {
    "firehose": gzip.compress,
    "twice.gz": lambda data: gzip.compress(gzip.compress(data)),
    "misnamed.txt": lambda data: bytes(cramjam.zstd.compress(data)),
    "a.deflate": zlib.compress,
    "deflated": zlib.compress,
    "a.zip": zipped,
    "zipped": zipped,
    "a.snappy": hadoop(cramjam.snappy.compress_raw),
    "firehose.hsnappy": hadoop(cramjam.snappy.compress_raw),
    "pzstd": lambda data: b"P*M\x18\x04" + bytes(7) + bytes(cramjam.zstd.compress(data)),
    "framed.snappy": lambda data: bytes(cramjam.snappy.compress(data)),
    "a.lz4": hadoop(lambda data: cramjam.lz4.compress_block(data, store_size=False)),
    "framed.lz4": lambda data: bytes(cramjam.lz4.compress(data)),
}


def test_each_codec_is_read_whole_and_is_damaged_when_cut(root):
    for name, pack in PACKERS.items():
        path = put(f"{root}/{name}", packed := pack(DATA))
        assert Direct(700).lines(path, errors="replace") == LINES, name
        with pytest.raises(DataError, match=r"is (cut short|damaged).*skip_damaged_files"):
            Direct().lines(put(path, packed[:-30]), errors="replace")


def test_compression_says_what_neither_name_nor_bytes_do():
    path = put("part", PACKERS["a.snappy"](DATA))
    assert Direct(700).run(cmr.read_text(path, compression="snappy").node) == LINES
    with pytest.raises(cmr.UsageError, match="'lz4'"):
        cmr.read_text(path, compression="brotli")


def test_a_compressed_file_that_was_not_looked_at_is_never_read_from_its_middle(monkeypatch):
    monkeypatch.setattr(files, "_MOST_FILES_SAMPLED", 0)
    with pytest.raises(DataError, match="compression="):
        Direct(700).lines(put("stream", gzip.compress(DATA)), errors="replace")


def test_archives_and_binary_formats_are_named_and_never_taken_for_text():
    with tarfile.open(fileobj=(tar := io.BytesIO()), mode="w:gz") as archive:
        archive.addfile(tarfile.TarInfo("a"))
    pl.DataFrame({"a": [1]}).write_parquet(parquet := io.BytesIO())
    kinds = {"tar archive": tar.getvalue(), "Parquet": parquet.getvalue()}
    for kind, data in (kinds | {"zip archive of 2 files": zipped(DATA, "b")}).items():
        for read in (lambda path: Direct().lines(path, errors="replace"), Direct().csv):
            with pytest.raises(DataError, match=kind) as caught:
                read(put("file", data))
            assert "encoding=" not in str(caught.value)


def test_other_forms_are_neither_text_nor_damaged():
    for name in ("a.snappy", "a.lz4"):
        with pytest.raises(DataError, match="compression='snappy' or"):
            Direct().lines(put("part", PACKERS[name](DATA)), errors="replace")
    for name, data, kind in [
        ("spark.snappy", b"\x82SNAPPY\0\0\0\0\1", "compressed by snappy-java"),
        ("spark.lz4", b"LZ4Block\x25\1\1\0\0", "compressed by lz4-java"),
        ("a.parquet.gzip", b"PAR1\x15\4", "Parquet"),
    ]:
        with pytest.raises(DataError, match=f"is {kind}, and not text"):
            Direct().lines(put(name, data))
    for encoding in ("utf-16-be", "utf-32-be"):
        assert Direct().lines(put("wide", "abcdef".encode(encoding)), encoding) == ["abcdef"]


def test_the_only_file_of_a_zip_is_read_though_it_is_hidden():
    with zipfile.ZipFile("a.zip", "w") as archive:
        archive.writestr(".history", "a")
    assert Direct().lines("a.zip") == ["a"]


ROWS = [{"n": n, "text": 'é }{ "],\n', "more": {"list": [n]}} for n in range(320)]
SPELLINGS = {
    "run together": "".join(map(json.dumps, ROWS)),
    "run together, in lines": "\n".join(
        "".join(map(json.dumps, ROWS[n : n + 4])) for n in range(0, 320, 4)
    ),
    "indented": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "an indented array": "\ufeff"
    + json.dumps(ROWS, indent=1, ensure_ascii=False).replace("\n", "\r\n"),
    "an array of lines": "[" + ",\n".join(map(json.dumps, ROWS)) + "]\n",
}


def test_json_that_is_not_one_value_to_a_line(root):
    for name, text in SPELLINGS.items():
        path = put(f"{root}/a", text)
        assert Direct(5000).values(path) == ROWS, name
        assert Direct(5000).jsonl(path).to_dicts() == ROWS, name
    for rows in (ROWS, ROWS[:2], []):
        assert Direct(5000).jsonl(put(path, json.dumps(rows))).to_dicts() == rows
        assert Direct(5000).values(path) == [rows]
    with pytest.raises(DataError, match=r"/a is not one JSON value to a line.*at byte"):
        Direct().jsonl(put(path, json.dumps(ROWS, indent=1)[:-2]))


def test_a_line_break_is_space_between_values_and_bad_inside_a_string():
    direct = Direct(max_bad_records=1)
    path = put("a", '{\n"a": "x\ny"\n}\n{"a":\r"z"}[ ]')
    assert (direct.jsonl(path).rows(), direct.skipped_lines) == ([("z",)], [1])
    assert Direct().jsonl(put("a", '[\r {\r  "a": 1\r }\r]')).rows() == [(1,)]
    assert Direct().jsonl(put("a", "[ ]")).is_empty()


@settings(max_examples=60)
@given(st.lists(st.integers() | st.floats(-1e99, 1e99) | st.text(max_size=3)), st.integers(1, 9))
def test_framing_never_depends_on_where_pieces_end(values, step):
    data = json.dumps(values, indent=1, ensure_ascii=False).encode()
    pieces = (data[at : at + step] for at in range(0, len(data), step))
    lines = b"".join(json_framing.RECORDS.as_lines(pieces, "")).split(b"\n")[:-1]
    assert list(map(json.loads, lines)) == values


@pytest.mark.parametrize(
    "line",
    [
        '{"a":1,"a":2}',
        '{"a":1,"s":{"a":5},"t":"}","a":2}',
        '{"l":[{"a":1},{"a":3,"a":4}]}',
        '{"s":{"a":5},"t":"x","s":{"a":6}}',
    ],
)
def test_a_repeated_key_has_its_last_value_in_both_readers(line):
    usual = '{"a":0,"s":{"a":0},"t":"","l":[{"a":0},{"a":0}]}\n'
    path = put("a.jsonl", usual * 50 + line)
    row = Direct().jsonl(path).row(-1, named=True)
    assert {k: v for k, v in row.items() if v is not None} == json.loads(line)
    assert Direct().values(path)[-1] == json.loads(line)


def test_a_folders_column_has_one_type_whichever_are_read(root):
    for month in ("09", "10", "11"):
        put(f"{root}/month={month}/a.csv", "n\n1\n")
    put(f"{root}/_temporary/day=x/a.csv", "n\n1\n")
    for paths in (f"{root}/month=1*/*", [f"{root}/month=10", f"{root}/month=11/a.csv"]):
        assert Direct().csv(paths)["month"].to_list() == ["10", "11"]


def test_other_spellings_of_a_path():
    assert absolute("s3a://b/k/") == absolute("s3n://b/k") == "s3://b/k"
    assert absolute("file:///a%20b") == absolute("file:/a b") == "/a b"
    with pytest.raises(cmr.UsageError):
        absolute("file://elsewhere/a")


def test_an_object_whose_keys_are_data_can_be_a_map():
    schema = {"m": pl.Map(pl.Int32, pl.Date)}
    path = put("a.jsonl", '{"m": {"1": "2024-01-31"}}\n{"m": {}}\n{}\n{"m": 5}\n')
    frame = (direct := Direct(max_bad_records=1)).jsonl(path, schema=schema)
    assert frame["m"].to_list() == [{1: dt.date(2024, 1, 31)}, {}, None]
    assert direct.skipped_lines == [4]
