"""Readers and output folders within whole jobs."""

import os
from pathlib import Path
from types import SimpleNamespace

import pytest

import cmr
from cmr.connectors.destinations import Destination
from cmr.errors import MissingError
from cmr.protocol.records import File
from cmr.services.interfaces import Span
from cmr.services.routing import RoutingStore
from gridbatch_ops.sources import read_csv, read_jsonl
from tests.conftest import python
from tests.formats.direct import Direct, put


def contents(folder):
    store = RoutingStore()
    return {e.url.removeprefix(f"{folder}/"): store.get(Span(e.url)) for e in store.walk(folder)}


def test_whole_files_and_the_file_in_hand(root):
    paths = [put(f"{root}/a.gz", b"\xff"), put(f"{root}/b", b""), put(f"{root}/c", b"1\n2")]
    assert cmr.read_files(root).collect() == list(zip(paths, [b"\xff", b"", b"1\n2"], strict=True))
    assert cmr.read_text(paths[1:]).map(lambda _: cmr.current_file()).collect() == [paths[2]] * 2


def test_a_workspace_on_aws_reads_and_writes_local_files(on_aws):
    put("in/k=1/a.csv", "x\n1\n2\n")
    read_csv("in").map(lambda row: row | {"file": cmr.current_file()}).write_jsonl("out")
    assert Direct().jsonl("out").rows() == [(x, 1, os.path.abspath("in/k=1/a.csv")) for x in (1, 2)]


def test_a_functions_bad_record_is_placed_by_its_line():
    cmr.configure(split_bytes=3000)
    put("a.txt", "1\n" * 4000 + "oops\n" + "1\n" * 10)
    with pytest.raises(cmr.JobFailedError, match=r"(?s)a\.txt, line 4,001.*oops"):
        cmr.read_text("a.txt").map(int).count()


@pytest.mark.parametrize(
    ("read", "content"),
    [
        (cmr.read_jsonl, "1\n{\n" * 3),
        (read_jsonl, '{"a":1}\n{\n' * 3),
        (read_csv, "a,b\n" + "1,2\n3\n" * 3),
    ],
    ids=["values", "objects", "csv"],
)
def test_skips_are_counted_exactly_across_tasks_and_readers(read, content):
    source = read(put("a", content))
    cmr.configure(split_bytes=7, max_bad_records=3)
    assert source.union(source).count() == 6
    assert len({skipped.place for skipped in cmr.last_job().skipped}) == 3
    assert len(cmr.last_job().skipped) == 3
    cmr.configure(max_bad_records=2)
    with pytest.raises(cmr.JobFailedError, match="max_bad_records"):
        source.count()


def test_an_input_replaced_while_the_job_runs():
    path = os.path.abspath(put("a.txt", "1\n" * 500_000))

    def replace(line):
        if os.path.getsize(path) > 2:
            Path(path).write_text("2\n")
        return line

    cmr.configure(split_bytes=10**7, max_bad_records=9)
    with pytest.raises(cmr.JobFailedError, match="changed after the job listed it"):
        cmr.read_text(path).map(replace).count()


def test_output_inside_the_input_is_refused(root):
    put(f"{root}/in/a.txt", "a")
    for source in ("in", "in/*", "in/**/*.txt", "*/*/*.txt"):
        put(f"{root}/in/sub/b.txt", "b")
        with pytest.raises(cmr.UsageError, match="inside the input"):
            cmr.read_text(f"{root}/{source}").write_text(f"{root}/in/out")
    assert not contents(f"{root}/in/out")
    cmr.read_text(f"{root}/in/*.txt").write_text(f"{root}/in/out")


def test_old_output_stays_until_the_new_is_whole(root):
    out = f"{root}/out"
    cmr.from_items(["old"]).write_text(out)
    put(f"{out}/notes.md", "mine")
    before = contents(out)
    with pytest.raises(cmr.UsageError, match="overwrite=True"):
        cmr.from_items(["new"]).write_text(out)
    with pytest.raises(cmr.JobFailedError, match="line break"):
        cmr.from_items(["new", "\n"]).write_text(out, overwrite=True)
    assert contents(out) == before
    cmr.from_items(["new"]).write_text(out, overwrite=True)
    assert [data for name, data in sorted(contents(out).items())][1:] == [b"", b"mine", b"new\n"]
    assert cmr.read_text(out).collect() == ["new"]


def test_files_that_we_did_not_write_are_never_deleted():
    put("out/part-00000.txt", "theirs")
    with pytest.raises(cmr.UsageError, match="did not write"):
        cmr.from_items(["a"]).write_text("out", overwrite=True)
    assert os.listdir("out") == ["part-00000.txt"]


def test_a_worker_that_dies_after_writing_or_writes_late_adds_no_rows(root):
    store, destination = RoutingStore(), Destination(f"{root}/out", ".txt", overwrite=True)

    def prepare(job, text):
        staged = File("", put(f"{root}/{job}/chunk", text), len(text), 1)
        access = SimpleNamespace(store=store)
        return destination.prepare(access, job, [staged], f"{root}/{job}/marker")

    def publish(publication):
        for _ in range(2):  # The first attempt died before it could commit.
            destination.copy(store, publication)
            store.delete([move.staged for move in publication.moves])
        for _ in range(2):
            destination.seal(store, publication)

    publish(late := prepare("270101-000000-aaaaaaaaaa", "old\n"))
    publish(prepare("270101-000001-bbbbbbbbbb", "new\n"))
    for step in (destination.copy, destination.seal):
        with pytest.raises(MissingError):
            step(store, late)
    assert sorted(contents(f"{root}/out").values()) == [b"", b"", b"new\n"]
    assert Direct().lines(f"{root}/out") == ["new"]


def test_records_need_no_polars_in_the_submitter():
    python(
        "-c",
        "import sys, cmr; open('in', 'w').write('1')\n"
        "cmr.read_jsonl('in').union(cmr.from_items([2])).map(str).head(2).write_text('out')\n"
        "assert cmr.read_text('out').collect() == ['1', '2'] and 'polars' not in sys.modules",
    )
