"""`write_files`: each record becomes one file, or nothing is written."""

import os
from pathlib import Path, PurePath

import pytest

import cmr
from cmr.connectors import file_paths
from cmr.connectors.moves import Move, copy_whole
from cmr.errors import MissingError
from cmr.services.routing import RoutingStore, absolute
from tests.formats.direct import put
from tests.formats.test_jobs import contents

FILES = {"a": b"1", "b/c/d.bin": b"\xff\0", "b/empty": b"", ".e/ü +%20#?*.txt": b"2"}


def test_each_record_is_a_file_and_overwrite_leaves_the_others(root):
    cmr.from_items(FILES.items()).write_files(root)
    assert contents(root) == FILES
    with pytest.raises(cmr.UsageError, match="already holds files"):
        cmr.from_items([("new", b"")]).write_files(root)
    cmr.from_items([PurePath("a"), "b/empty", "b/new"]).map(
        lambda path: (path, memoryview({"a": b"2", "b/new": b"3"}.get(str(path), b"")))
    ).write_files(root, overwrite=True)
    assert contents(root) == FILES | {"a": b"2", "b/new": b"3"}
    if os.path.isdir(root):
        assert sorted(os.listdir(root)) == [".e", "a", "b"]


def test_a_workspace_on_aws_fills_a_local_folder_once_for_a_named_run(on_aws, monkeypatch):
    cmr.configure(name="once")
    files = cmr.from_items(FILES.items())
    first = files.write_files("out")
    assert contents(absolute("out")) == FILES
    put("out/a", "edited")
    monkeypatch.setattr(cmr.client.naming, "_runs", type(cmr.client.naming._runs)(list))
    assert files.write_files("out").id == first.id
    assert Path("out/a").read_text() == "edited"


def test_no_records_make_an_empty_folder():
    cmr.from_items([]).write_files("out")
    assert os.listdir("out") == []


@pytest.mark.parametrize(
    ("records", "cause"),
    [
        ([("a/b", b"1"), ("a/b", b"1")], "More than one record has the path 'a/b'"),
        ([("a/b/c", b""), ("a", b"")], "'a' is both a file and a folder of 'a/b/c'"),
        ([("../a", b"")], r"'\.\./a' must be relative"),
        ([("a", "text")], "'a' is a str, not bytes"),
        (["ab"], "pairs of a relative path and bytes"),
    ],
)
def test_a_bad_record_is_named_and_never_skipped_and_nothing_is_written(records, cause):
    cmr.configure(split_bytes=1, max_bad_records=9)
    with pytest.raises(cmr.JobFailedError, match=cause):
        cmr.from_items([("fine", b""), *records]).write_files("out")
    assert not os.path.exists("out")


@pytest.mark.parametrize(
    "path",
    [
        *("", ".", "a/", "a//b", "./a", "/a", "a/../b", "s3://b/k", "a\0", "a\n", "\udc80"),
        *("é" * 128, "a/" * 600 + "a", ".draft-0123456789abcdef", ".cmr", ".cmr/jobs/a"),
    ],
    ids=lambda path: ascii(path[:24]),
)
def test_an_unusable_path_is_refused(path):
    with pytest.raises(cmr.UsageError) as refusal:
        file_paths.check_path(path, "/out", "/out/.cmr")
    assert repr(path) in str(refusal.value)


@pytest.mark.parametrize(("path", "cause"), [("a", "is a folder"), ("a/b/c", "needs a folder")])
def test_what_is_in_the_way_is_not_replaced(root, path, cause):
    put(f"{root}/a/b", "old")
    with pytest.raises(cmr.UsageError, match=f"'{path}' {cause}"):
        file_paths.replaced_versions(RoutingStore(), root, ["fine", path])


@pytest.mark.parametrize("path", ["link", "link/a"])
def test_no_path_goes_through_a_link(path):
    for folder in ("out", "elsewhere"):
        os.mkdir(folder)
    os.symlink("../elsewhere", "out/link")
    with pytest.raises(cmr.JobFailedError, match=f"'{path}' could leave"):
        cmr.from_items([("fine", b""), (path, b"")]).write_files("out", overwrite=True)
    assert (os.listdir("out"), os.listdir("elsewhere")) == (["link"], [])


def test_an_old_file_is_not_taken_for_a_copy(monkeypatch):
    store, (staged, final) = RoutingStore(), map(absolute, (put("new", "1"), put("old", "2")))
    move = Move(staged, final, 1, store.stat(final).version)
    with monkeypatch.context() as patch:
        patch.setattr(store, "copy", lambda *_: None)
        with pytest.raises(cmr.ServiceError, match="but not made"):
            copy_whole(store, move, final)
    os.remove(staged)
    with pytest.raises(MissingError, match="is gone"):
        copy_whole(store, move, final)
