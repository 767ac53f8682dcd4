"""`skip_damaged_files`: the result is that of the sound files alone, and the others are listed."""

import io
import lzma
import os
import zlib

import polars as pl
import pytest

import cmr
import gridbatch_ops as gb
from cmr.errors import DataError
from cmr.formats.compression import compressed
from cmr.formats.parquet import checking as parquet_checking
from cmr.formats.splits import InputFile, Split
from cmr.services.routing import RoutingStore, absolute
from tests.conftest import python, script
from tests.formats.direct import Direct, put

SKIP = {"skip_damaged_files": True}


def parquet(**columns):
    buffer = io.BytesIO()
    pl.DataFrame(columns).write_parquet(buffer, row_group_size=100)
    return buffer.getvalue()


def with_a_bad_last_page(**columns):
    data = parquet(**columns)
    end = len(data) - int.from_bytes(data[-8:-4], "little") - 8
    page = data.rindex(b"\x28\xb5\x2f\xfd", 0, end)  # How zstd's data begins.
    return data[:page] + b"\xff" * 8 + data[page + 8 :]


def cut_short(text, suffix=".gz"):
    return compressed(text.encode(), suffix)[:-3]


def skipped():
    return [os.path.basename(one.place) for one in cmr.last_job().skipped]


def test_damaged_compression_gives_no_line_and_is_listed_once(capfd):
    lines = "".join(f"{n}\n" for n in range(100_000))
    for suffix in (".bz2", ".gz", ".xz", ".zst"):
        put(f"in/cut{suffix}", cut_short(lines, suffix))
        put(f"in/sound{suffix}", compressed(b"1\n", suffix))
    put("in/not.gz", "2\n")
    put("in/plain", "3\n{\n")
    put("in/zeros.gz", bytes(100))
    cmr.configure(max_bad_records=1, split_bytes=100_000)
    both = cmr.read_jsonl("in", **SKIP).union(cmr.read_text("in", **SKIP))
    assert both.collect() == [3, 1, 1, 1, 1, "3", "{", "1", "1", "1", "1"]
    damaged = ["cut.bz2", "cut.gz", "cut.xz", "cut.zst", "not.gz", "zeros.gz"]
    assert skipped() == [*damaged, "plain, line 2"]
    first = cmr.last_job().skipped[0]
    assert (first.place, "is cut short" in first.error) == (absolute("in/cut.bz2"), True)
    assert capfd.readouterr().err.count("Skipped 6 damaged files") == 1
    assert cmr.last_job().report().read_text().count("zeros.gz is damaged") == 1


@pytest.mark.parametrize(
    ("read", "sound", "other"),
    [
        (gb.read_csv, "n\n1\n", "n,extra\n" + "text,1\n" * 50_000),
        (gb.read_jsonl, '{"n":1}\n', '{"n":"text","extra":1}\n' * 50_000),
    ],
    ids=["csv", "jsonl"],
)
def test_neither_a_damaged_file_nor_its_folders_have_a_say_in_the_schema(read, sound, other):
    put("in/a=1/k=x/first.gz", cut_short(other))
    put("in/k=1/sound.gz", compressed(sound.encode(), ".gz"))
    put("in/k=2/sound", sound)
    put("in/k=y/last.gz", other)
    found = read("in", **SKIP).filter(pl.col("k") > 1).collect()
    assert found.equals(pl.DataFrame({"n": [1], "k": [2]}))
    assert skipped() == ["first.gz", "last.gz"]


def put_a_lake(root, sound_files):
    put(f"{root}/k=0/pages", with_a_bad_last_page(n=["text"] * 300, extra=range(300)))
    for number in range(sound_files):
        put(f"{root}/k=1/{number:02}", parquet(n=[number]))
    put(f"{root}/k=x/cut", parquet(n=[1])[:-5])
    put(f"{root}/k=x/footer", parquet(n=[1])[:-40] + b"\xff" * 32 + parquet(n=[1])[-8:])
    put(f"{root}/k=x/text", "n\n1\n")
    return pl.DataFrame({"n": range(sound_files), "k": [1] * sound_files})


@pytest.mark.parametrize("count", [2, 70])
def test_damaged_parquet_is_left_out_however_many_files_there_are(count):
    rows = put_a_lake("in", count)
    table = gb.read_parquet("in", **SKIP)
    assert table.collect().equals(rows)
    assert table.select("n").head(1).collect().equals(rows[:1, :1])
    assert skipped() == ["pages", "cut", "footer", "text"]


def test_on_aws_files_are_checked_on_s3_and_after_an_upload(on_aws, aws_bucket):
    rows = put_a_lake(f"{aws_bucket}/in", 1)
    put("in/a.gz", cut_short("n\n1\n"))
    put("in/b", "n\n0\n")
    joined = gb.read_parquet(f"{aws_bucket}/in", **SKIP).join(gb.read_csv("in", **SKIP), on="n")
    assert joined.collect().equals(rows)
    assert skipped() == ["a.gz", "pages", "cut", "footer", "text"]


def test_the_shares_of_a_large_parquet_file_cover_its_row_groups(monkeypatch):
    monkeypatch.setattr(parquet_checking, "UNIT_BYTES", 1000)
    monkeypatch.setattr(parquet_checking, "SMALL_FILE_BYTES", 0)
    monkeypatch.setattr(parquet_checking, "_DECODED_AT_ONCE_BYTES", 500)
    monkeypatch.setattr("cmr.formats.parquet.reading._TAIL_BYTES", 8)
    store = RoutingStore()
    path = put("a", with_a_bad_last_page(m=range(1000), n=range(1000)))
    file = InputFile.of(store.stat(absolute(path)))
    last = parquet_checking.units_in(file) - 1
    parquet_checking.check(Split(file, 0, last), store.get_all)
    with pytest.raises(DataError, match="is damaged"):
        parquet_checking.check(Split(file, last), store.get_all)


def test_it_is_an_error_if_every_file_is_damaged():
    with pytest.raises(cmr.JobFailedError, match=r"Every file of \S+ is damaged. \S+a.gz is cut"):
        cmr.read_text(put("a.gz", cut_short("1\n")), **SKIP).count()


def test_what_is_not_damage_still_fails():
    put("in/a", parquet(n=[1]))
    put("in/b", parquet(n=["text"]))
    with pytest.raises(cmr.JobFailedError, match="differs from the files before it"):
        gb.read_parquet("in", **SKIP).collect()
    cmr.configure(slots=0)
    job = gb.read_parquet("in", **SKIP).write_csv("out", wait=False)
    os.remove("in/b")
    failed = python("-m", "cmr", "resume", job.id, check=False)
    assert "in/b does not exist" in failed.stderr


def test_a_window_too_large_for_us_is_not_damage():
    data = bytearray(lzma.compress(b"1\n"))
    data[16] = 36  # The first block's window, of 1 GiB.
    data[20:24] = zlib.crc32(data[12:20]).to_bytes(4, "little")
    with pytest.raises(cmr.JobFailedError, match="takes too much to decompress"):
        cmr.read_text([put("a.xz", bytes(data)), put("b", "1\n")], **SKIP).count()


@pytest.mark.parametrize(
    ("read", "name", "data"),
    [
        (Direct.lines, "a.gz", cut_short("1\n")),
        (Direct.csv, "a.xz", cut_short("n\n1\n", ".xz")),
        (Direct.jsonl, "a.bz2", b"{}\n"),
        (Direct.parquet, "a", b"n\n1\n"),
        (Direct.parquet, "a", with_a_bad_last_page(n=range(300))),
    ],
    ids=["text", "csv", "jsonl", "footer", "pages"],
)
def test_without_the_option_the_error_names_it(read, name, data):
    with pytest.raises(DataError, match=f"{absolute(name)} is .* pass skip_damaged_files=True"):
        read(Direct(), put(name, data))


def test_a_stage_is_added_only_where_there_may_be_damage_and_is_shared():
    put("a.gz", compressed(b"1\n", ".gz"))
    assert "damaged" not in cmr.read_text("a.gz").explain()
    assert "damaged" not in cmr.read_text(put("b.txt", "1\n"), **SKIP).explain()
    table = gb.read_parquet(put("c", parquet(n=[1], m=[2])), **SKIP)
    assert table.select("n").join(table, on="n").explain().count("find the damaged files") == 1


def test_a_job_with_the_option_can_be_detached():
    put("a.gz", cut_short("1\n"))
    code = 'cmr.read_text("a.gz", skip_damaged_files=True).write_text("out")'
    assert "To follow it" in python(script(code), CMR_DETACH=1).stderr
