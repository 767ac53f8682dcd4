"""A function that brings its process down takes nothing else with it, and is named."""

import ctypes
import os
import signal
import time
from pathlib import Path

import psutil
import pytest

import cmr
from tests.conftest import until
from tests.faults.watching import WORKER, calls, gate, outcomes, process_of


@pytest.mark.parametrize(
    ("disaster", "settings", "cause"),
    [
        ("ctypes.string_at(0)", {}, "SIGSEGV"),
        ("os.kill(os.getpid(), signal.SIGKILL)", {}, "running out of memory"),
        pytest.param(
            *("os.kill(os.getpid(), 40)", {}, "died with signal 40"),
            marks=pytest.mark.skipif(not hasattr(signal, "SIGRTMIN"), reason="Only Linux has it."),
        ),
        ("held = b'x' * (700 << 20); time.sleep(60)", {"memory_bytes": 16 << 20}, "memory_bytes"),
        ("bytearray(1 << 50)", {}, "ran out of memory"),
        ("ctypes.PyDLL(None).sleep(60)", {"task_seconds": 2.5}, "time limit of 2.5 s"),
        ("raise KeyboardInterrupt", {}, "KeyboardInterrupt(.|\n)*exit code 1"),
    ],
)
def test_the_error_names_the_cause_and_the_input(monkeypatch, disaster, settings, cause):
    def risky(line):
        exec(disaster, {"ctypes": ctypes, "os": os, "signal": signal, "time": time})

    monkeypatch.setattr("cmr.protocol.attempts.MAX_FAILURES", 1)
    Path("poison.txt").write_text("a line\n")
    cmr.configure(**settings)
    with pytest.raises(cmr.JobFailedError, match=cause) as caught:
        cmr.read_text("poison.txt").map(risky).collect()
    assert "poison.txt" in str(caught.value)


def test_a_crash_is_retried_and_spares_the_task_beside_it(tmp_path):
    through = gate(tmp_path)

    def crash_once(name):
        through(name)
        if name == "fragile" and os.path.exists("fuse"):
            os.remove("fuse")
            ctypes.string_at(0)
        return name

    for name in ("fuse", "hold-steady"):
        Path(name).touch()
    job = cmr.from_items(["steady", "fragile"]).map(crash_once).write_text("out", wait=False)
    until(lambda: calls()["fragile"] == 2 and calls()["steady"])
    Path("hold-steady").unlink()
    assert outcomes(job.wait())[:2] == [["committed"], ["failed", "committed"]]


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_no_child_outlives_a_killed_supervisor(tmp_path, spawn):
    through = gate(tmp_path)

    def stuck(name):
        through(name)
        ctypes.PyDLL(None).sleep(100) if name == "holding-the-gil" else time.sleep(100)

    cmr.configure(slots=0)
    worker = spawn(*WORKER, "--slots", 3)
    cmr.from_items(["holding-the-gil", "asleep"]).map(stuck).write_text("out", wait=False)
    until(lambda: len(calls()) == 2)
    children = psutil.Process(worker.pid).children(recursive=True)
    assert len(children) == 4  # One is idle, and one is the fork server.
    assert process_of("holding-the-gil") in [child.pid for child in children]
    worker.kill()
    until(lambda: all(map(is_gone, children)), seconds=20)
