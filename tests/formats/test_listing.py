import json
import os

import pytest

import cmr
import gridbatch_ops as gb
from cmr.connectors import listing
from cmr.connectors.listing import Inputs, list_files
from cmr.errors import DataError, MissingError, UsageError
from cmr.services.routing import RoutingStore
from tests.formats.direct import Direct, put

PART = "part-0000{}-270101-000000-abcdef0123.txt"


def names(root, *paths):
    entries = list_files(Direct().job, Inputs.of([f"{root}/{path}" for path in paths])).entries
    return [entry.url.removeprefix(f"{root}/") for entry in entries]


def fill(root, *paths):
    RoutingStore().put_all((f"{root}/{path}", path.encode()) for path in paths)


def test_odd_names_are_each_read_once(root):
    odd = sorted(["a b", "a+b", "a%20b", "a#b", "a?b", "a[b", "a[b]", "\u00e9t\u00e9", "d[1]/x"])
    fill(root, *odd, "ab", "d1/x")
    assert Direct().lines(root) == sorted([*odd, "ab", "d1/x"])
    assert Direct().lines([f"{root}/{name}" for name in odd * 2]) == odd
    assert "d[1]/x" in names(root, "d[1]/*")


def test_globs(root):
    fill(root, "a.txt", "_b.txt", ".c.txt", "d.csv", "e/f.txt", "e/g/h.txt", "e/_temporary/i.txt")
    assert names(root, "*.txt") == ["_b.txt", "a.txt"]
    assert names(root, "*/*.txt") == ["e/f.txt"]
    assert names(root, "e/**/*.txt") == names(root, "e/*") == ["e/f.txt", "e/g/h.txt"]
    assert names(root, "e", "[ad].???") == ["a.txt", "d.csv", "e/f.txt", "e/g/h.txt"]
    for nothing in ("*.json", "missing", "a.txt/*"):
        with pytest.raises(MissingError, match="No files match"):
            names(root, nothing)


def test_a_folder_from_spark(root):
    fill(root, "part-0.csv", ".part-0.csv.crc", "_SUCCESS", "_temporary/0/x", "_k=1/part-1.csv")
    assert names(root, "") == names(root, "*") == ["_k=1/part-1.csv", "part-0.csv"]


@pytest.mark.parametrize("version", [1, 2])
def test_our_own_folder_is_read_by_its_marker(root, version):
    job = "270101-000000-aaaaaaaaaa"
    first, second, stray = (f"part-0000{number}-{job}.txt" for number in range(3))
    fill(f"{root}/out", first, second, stray, "notes.md")
    for pattern in ("out", "out/part-*", "*/*.txt"):
        with pytest.raises(DataError, match="unfinished output"):
            names(root, pattern)
    if version == 1:
        listed = {"format": 1, "job": job, "files": [first, second]}
        put(f"{root}/out/_SUCCESS", json.dumps(listed))
    else:
        put(f"{root}/out/_SUCCESS", "")
        put(f"{root}/out/_cmr.2_{job}_2_txt", "")
    for pattern in ("out", "out/*", "out/part-*", "*/*.txt"):
        assert names(root, pattern) == [f"out/{first}", f"out/{second}"]
    assert names(root, "out/*.md") == ["out/notes.md"]
    RoutingStore().delete([f"{root}/out/{second}"])
    with pytest.raises(MissingError, match="marker lists it"):
        names(root, "out")
    put(f"{root}/out/_cmr.3_whatever", "")
    with pytest.raises(DataError, match="newer cmr"):
        names(root, "out")


def test_folder_markers_are_skipped(aws, aws_bucket):
    for key in ("in/", "in/sub/", "in/sub_$folder$", "in/sub/a"):
        aws("s3").put_object(Bucket=aws_bucket.removeprefix("s3://"), Key=key, Body=b"")
    assert names(aws_bucket, "in") == ["in/sub/a"]


@pytest.mark.parametrize("path", ["in", "in/", "i*", "in/*", "in/**"])
def test_an_empty_object_named_like_a_folder_is_the_folder(aws_bucket, path):
    for key in ("in", "in/sub", "in/sub/deep", "in/empty", "in_$folder$"):
        put(f"{aws_bucket}/{key}", b"")
    fill(aws_bucket, "in/sub/deep/a")
    assert names(aws_bucket, path) == ["in/empty", "in/sub/deep/a"]
    assert names(aws_bucket, "in/empty") == ["in/empty"]


MARKERS = [
    *("_SUCCESS", "_cmr.jpg", "_metadata", "_common_metadata", "_committed_12", "_started_12"),
    *("._SUCCESS.crc", "_temporary/0/a.jpg", "_spark_metadata/0", "a_$folder$"),
]


def notices(capsys, read):
    direct = Direct()
    read(direct.job)
    assert not capsys.readouterr().err
    for action in direct.job.before_start:
        action()
    return capsys.readouterr().err.splitlines()


@pytest.mark.parametrize("path", ["", "/*", "/**", "/**/*.jpg"])
def test_whole_files_skip_only_hidden_files_and_markers(root, path):
    photos = ["_DSC0001.jpg", "_raw/_started_up.jpg", "_raw/x/_metadata/a.jpg", "a.jpg"]
    fill(root, *photos, ".b.jpg", ".git/c.jpg")
    RoutingStore().put_all((f"{root}/{name}", b"") for name in MARKERS)
    direct = Direct()
    found = direct.run(cmr.read_files(root + path).node)
    assert found == [(f"{root}/{name}", name.encode()) for name in photos]


def test_files_that_are_passed_over_are_counted(root, capsys):
    def said(*paths):
        return notices(
            capsys, lambda builder: list_files(builder, Inputs.of([root + p for p in paths]))
        )

    fill(root, "a.csv")
    RoutingStore().put_all((f"{root}/{name}", b"") for name in MARKERS)
    assert said("") == []
    fill(root, "_b.csv", "_old/c.csv", "sub/.d.csv", f"out/{PART.format(0)}", "out/notes.md")
    put(f"{root}/out/_SUCCESS", json.dumps({"job": "job", "files": [PART.format(0)]}))
    (line,) = said("")
    assert f"Passed over 4 files, such as {root}/_b.csv." in line
    assert "Passed over 3 files" in said("", "/_b.csv")[0]
    assert f"Passed over 1 file, {root}/out/notes.md." in said("/out")[0]
    assert said("/*.csv") == []
    with pytest.raises(MissingError, match=r"No files match .* Passed over 1 file"):
        said("/sub")


def test_a_script_is_told_once_and_only_by_a_job(capsys):
    put("in/a.csv", "n\n1\n")
    put("in/_b.csv", "n\n2\n")
    table = gb.read_csv("in")
    table.explain()
    assert cmr.read_files("in").count() == 2
    assert "Passed over" not in capsys.readouterr().err
    assert table.schema.names() == ["n"]
    assert table.collect().rows() == [(1,)]
    assert capsys.readouterr().err.count("Passed over 1 file") == 1


def test_a_long_list_of_objects_takes_no_request_for_each(aws_bucket, monkeypatch):
    wanted = [f"in/{number:02}" for number in range(25)]
    fill(aws_bucket, *wanted, "in/other")
    monkeypatch.setattr(RoutingStore, "stat", None)
    assert Direct().lines([f"{aws_bucket}/{name}" for name in wanted]) == wanted


def test_many_small_files_share_tasks(tmp_path):
    expected = [f"{number:04}" for number in range(2500)]
    fill(tmp_path / "in", *expected)
    direct = Direct()
    assert direct.lines("in") == expected
    assert 1 < len(direct.parts) < 20


def test_a_slow_listing_shows_progress(tmp_path, monkeypatch, capsys):
    fill(tmp_path, "in/a", "in/b")
    names(tmp_path, "in")
    assert not capsys.readouterr().err
    monkeypatch.setattr(listing, "_PROGRESS_SECONDS", 0)
    names(tmp_path, "in")
    assert f"2 files listed for {tmp_path}/in" in capsys.readouterr().err


def test_a_local_glob_visits_only_what_it_could_match(tmp_path, monkeypatch):
    fill(tmp_path, "a.txt", "huge/b")
    visited, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: visited.append(str(path)) or scandir(path))
    assert names(tmp_path, "*.txt") == ["a.txt"]
    assert not any("huge" in path for path in visited)


@pytest.mark.parametrize("paths", [[], None, b"a", [1], "", "https://example.invalid/a"])
def test_what_is_no_path_is_refused(paths):
    with pytest.raises(UsageError):
        Inputs.of(paths)
