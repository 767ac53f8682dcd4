import json
import os
import pty
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import polars as pl
import pytest

import cmr
import gridbatch_ops as gb
from cmr.client.progress import ProgressDisplay
from cmr.client.session import in_background, session
from cmr.protocol import attempts
from cmr.protocol.records import Attempt, TaskId
from cmr.protocol.view import JobView
from cmr.protocol.watch import Watch
from cmr.report import summary
from tests.conftest import command, until
from tests.report.conftest import HOSTILE


def held_job():
    """Of its tasks, the one with line 7 fails once, and then waits for the file `go`."""

    def step(line):
        print("saw", line)
        if line == "7" and not os.path.exists("failed"):
            Path("failed").touch()
            raise ValueError("only once")
        while line == "7" and not os.path.exists("go"):
            time.sleep(0.02)
        return line

    Path("in.txt").write_text("".join(f"{n}\n" for n in range(8)))
    cmr.configure(split_bytes=4)
    job = cmr.read_text("in.txt").map(step).write_text("out", wait=False)
    until(lambda: (now := job.status()).tasks_done == 3 and now.retries and now.oldest)
    return job


def test_status_and_logs_follow_a_job_that_is_held_up(spawn):
    job = held_job()
    watching = spawn("-m", "cmr", "status", "--watch", job.id)
    following = spawn("-m", "cmr", "logs", "--follow", job.id)

    status = json.loads(command("status", "--json").stdout)
    assert (status["id"], status["state"], status["tasks_total"]) == (job.id, "running", 4)
    assert (status["workers"], status["slots"], status["oldest"]["task"]) == (1, 2, 3)
    assert status["retrying"] == "ValueError: only once"
    first = status["phases"][0]
    assert (first["records_in"], first["bytes_in"], first["records_out"]) == (6, 12, 6)
    assert (first["tasks_done"], first["tasks_running"], first["retries"]) == (3, 1, 1)
    until(lambda: "unknown" in summary.as_text(job.status()))
    assert "Oldest: task 3 of stage 1 map" in summary.as_text(job.status())
    assert "1 map 3/4" in watching.stderr.readline()
    assert following.stdout.readline().startswith("==> task 0 of stage 1 map")

    Path("go").touch()
    job.wait()
    assert "succeeded" in watching.communicate()[0]
    followed = following.stdout.read()
    assert [followed.count(f"saw {n}") for n in range(8)] == [1] * 6 + [2, 2]
    logs = command("logs", job.id, "--json", "--stage", "1", "--task", "3").stdout.splitlines()
    assert [(log["outcome"], log["text"]) for log in map(json.loads, logs)] == [
        ("failed", "saw 6\nsaw 7\n"),
        ("committed", "saw 6\nsaw 7\n"),
    ]


def test_with_no_worker_it_says_what_to_type():
    cmr.configure(slots=0, workspace="my space")
    job = cmr.from_items([1]).write_text("out", wait=False)
    last_line = summary.as_text(job.status()).splitlines()[-1]
    assert last_line == f"No worker is running. Start one with: cmr worker -w '{job.workspace}'"
    assert "fleet" in summary.as_text(job.status(), expects_workers=True).splitlines()[-1]
    job.cancel()


def test_a_sampling_watch_comes_to_a_silent_task_anywhere():
    def stop_here(_):
        raise cmr.UsageError("No task may finish.")

    cmr.configure(split_bytes=1)
    with pytest.raises(cmr.JobFailedError):
        cmr.from_items(range(100)).map(stop_here).count()
    job = cmr.last_job()
    cmr.configure(slots=0)
    dead = Attempt(id="a", worker="gone", epoch=1, started=time.time() - 90, until=time.time() - 1)
    session().call(attempts.claim, TaskId(job.id, 0, 97), dead)
    watch = Watch(session().call(JobView.open, job.resume().id), sample=20)
    seen = [in_background(watch.look()).result().oldest for _ in range(10)]
    assert seen[0] is None or seen[0].task != 97
    assert (seen[-1].task, seen[-1].worker, seen[-1].silent) == (97, "gone", True)
    job.cancel()


def test_a_terminal_gets_bars_and_the_results_stay_on_standard_output():
    script = "import cmr, time; print(cmr.from_items([0.5] * 4).map(time.sleep).count())"
    ours, theirs = pty.openpty()
    variables = os.environ | {"TERM": "xterm", "COLUMNS": "100"}
    options = {"stdout": subprocess.PIPE, "stderr": theirs, "env": variables}
    with subprocess.Popen([sys.executable, "-c", script], **options) as process:
        os.close(theirs)
        drawn = b""
        with suppress(OSError), open(ours, "rb", buffering=0) as terminal:
            while more := terminal.read(1 << 16):
                drawn += more
        assert process.stdout.read() == b"4\n"
    assert b"has been running for" in drawn
    assert b"1 worker, 2 slots" in drawn


def test_in_a_notebook_users_text_stays_text_and_our_frames_are_hidden(monkeypatch):
    def fail(_):
        raise ValueError(HOSTILE)

    with pytest.raises(cmr.JobFailedError) as raised:
        cmr.from_items([1]).map(fail).count()
    rendered = "\n".join(raised.value._render_traceback_())
    assert "raise ValueError(HOSTILE)" in rendered
    assert "/cmr/client/" not in rendered

    shown = []
    handle = SimpleNamespace(update=lambda data, raw: shown.append(data))
    display = SimpleNamespace(display=lambda data, raw, display_id: shown.append(data) or handle)
    shell = SimpleNamespace(get_ipython=lambda: SimpleNamespace(kernel=None))
    monkeypatch.setitem(sys.modules, "IPython", shell)
    monkeypatch.setitem(sys.modules, "IPython.display", display)
    with ProgressDisplay() as progress:
        progress.show(cmr.last_job().status())
    assert shown[0]["text/html"] == cmr.last_job()._repr_html_()
    assert shown[1] == {"text/plain": ""}

    failed, frame = cmr.last_job(), pl.DataFrame({HOSTILE: [HOSTILE]})
    stored = gb.create_table("t", frame.schema)
    stored.append(frame)
    for thing in (failed, stored, gb.from_frame(frame).sort(HOSTILE), cmr.read_text("<img src=x")):
        assert "&lt;img src=x" in thing._repr_html_()
        assert "<img" not in thing._repr_html_()
    assert cmr.last_job() is failed


def test_help_loads_none_of_the_engine():
    loaded = command("--help", PYTHONPROFILEIMPORTTIME=1).stderr
    modules = {line.split("|")[-1].strip() for line in loaded.splitlines()}
    assert "cmr.cli.observe" in modules
    assert not modules & {"asyncio", "boto3", "polars", "pydantic", "rich"}
