import subprocess
import sys
from pathlib import Path

import pytest

import cmr
from cmr.client.replay import failed_request, replayed
from cmr.client.session import close_sessions, session
from tests.conftest import python
from tests.report.conftest import files_below

SCRIPT = """
import cmr, parsing

def total(key, values):
    for text in values:
        yield parsing.parse(text)

items = cmr.from_items(["1", "2", "oops", "4"])
items.map_reduce(lambda text: [(len(text), text)], total).write_jsonl("out")
"""
PARSING = """
import json

def parse(text):
    doubled = text * 2
    return json.loads(text)
"""


def test_pdb_opens_in_the_users_frame_even_where_the_source_is_gone(workspace):
    Path("script.py").write_text(SCRIPT)
    Path("parsing.py").write_text(PARSING)
    assert "cmr debug" in python("script.py", check=False).stderr
    Path("script.py").unlink()
    Path("parsing.py").unlink()
    before = files_below(workspace / "scratch"), files_below(workspace / "jobs")

    debugged = subprocess.run(
        [sys.executable, "-m", "cmr", "debug", "--pdb"],
        input="p doubled\nlist\nup\np key + 1000\nwhere\nquit\n",
        capture_output=True,
        text=True,
    )
    assert debugged.returncode == 1
    assert "JSONDecodeError" in debugged.stderr
    for shown in ("parsing.py(6)parse()", "'oopsoops'", "doubled = text * 2", "1004"):
        assert shown in debugged.stdout
    assert "-> yield parsing.parse(text)" in debugged.stdout
    assert "/cmr/mapreduce/" not in debugged.stdout + debugged.stderr
    assert (files_below(workspace / "scratch"), files_below(workspace / "jobs")) == before


def test_a_replay_that_succeeds_leaves_nothing_and_the_job_can_go_on(workspace, monkeypatch):
    def needs_a_file(number):
        yield Path("needed").read_text(), number

    monkeypatch.setattr(sys, "path", list(sys.path))
    with pytest.raises(cmr.JobFailedError):
        cmr.from_items([1]).map_reduce(needs_a_file, combiner=sum).write_text("out")
    job = cmr.last_job()
    close_sessions(keep_processes=True)
    Path("needed").write_text("key")
    before = files_below(workspace / "scratch"), job.status()

    with replayed(session(), failed_request(session(), job.id)) as replay:
        assert replay is None
    assert (files_below(workspace / "scratch"), job.status()) == before

    job.resume().wait()
    assert [part.read_text() for part in Path("out").glob("part-*")] == ["key\t1\n"]
    with pytest.raises(cmr.UsageError, match="has not failed"):
        failed_request(session(), job.id)


def test_a_task_that_publishes_is_not_replayed():
    def get_in_the_way(item):
        Path("out").mkdir(exist_ok=True)
        Path("out/theirs").touch()
        return item

    with pytest.raises(cmr.JobFailedError):
        cmr.from_items([1]).map(get_in_the_way).write_text("out")
    with pytest.raises(cmr.UsageError, match="failed while publishing"):
        failed_request(session(), cmr.last_job().id)
