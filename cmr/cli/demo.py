"""`cmr demo`: one job run calmly, and again while its processes are killed."""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from hashlib import sha256
from pathlib import Path

from cmr.client.job import Job
from cmr.client.progress import say
from cmr.client.session import close_sessions, session
from cmr.errors import Error
from cmr.protocol import jobs
from cmr.services.embedded.folder import local_errors
from cmr.terminal import echo

_PATIENCE_SECONDS = 120
_SCRIPT = """\
import random, sys, time
import cmr

def words(page):
    time.sleep(PAUSE)  # Stands in for work, and leaves time to kill.
    draw = random.Random(page)
    for _ in range(100):
        yield f"word{int(draw.paretovariate(0.5)) % 400}", 1

def total(word, counts):
    time.sleep(PAUSE)
    yield word, sum(counts)

PAUSE = float(sys.argv[2])
pages = cmr.from_items(range(1000))
pages.map_reduce(words, total, partitions=16).write_text(sys.argv[1])
"""
_SETTINGS = {"CMR_SLOTS": "2", "CMR_LEASE_SECONDS": "1.5", "CMR_SPLIT_BYTES": "300"}


class _Demo:
    """A workspace, and the processes that were started in it. None outlives the `ExitStack`."""

    def __init__(self, stack: ExitStack, folder: Path, pause_seconds: float) -> None:
        self._stack, self._folder = stack, folder
        self._workspace = str(folder / "workspace")
        self._deadline = time.monotonic() + _PATIENCE_SECONDS
        folder.mkdir()
        (folder / "wordcount.py").write_text(_SCRIPT)
        self._processes: list[subprocess.Popen[bytes]] = []
        self.submitter = self._start("wordcount.py", "counts", str(pause_seconds))
        while not (rows := session(self._workspace).call(jobs.all_jobs)):
            self._pause()
        self.job = Job(self._workspace, rows[0].id)

    def add_worker(self) -> subprocess.Popen[bytes]:
        return self._start("-m", "cmr", "worker", "--idle-exit", "30")  # Should we be killed.

    def until_done(self, tasks: float) -> None:
        while (status := self.job.status()).state == "running" and status.tasks_done < tasks:
            self._pause()

    def checksum(self) -> str:
        self.until_done(float("inf"))
        if error := self.job.status().error:
            raise Error(f"The demo's job failed.\n{error}")
        for process in self._processes:  # Each worker writes up its requests as it leaves.
            if process is not self.submitter:
                process.terminate()
            process.wait()
        parts = sorted((self._folder / "counts").glob("part-*"))
        return sha256(b"".join(part.read_bytes() for part in parts)).hexdigest()[:16]

    def _start(self, *arguments: str) -> subprocess.Popen[bytes]:
        inherited = {name: text for name, text in os.environ.items() if name[:4] != "CMR_"}
        places = {"CMR_WORKSPACE": self._workspace, "TMPDIR": str(self._folder)}
        with open(self._folder / "log", "ab") as log:
            process = subprocess.Popen(
                [sys.executable, *arguments],
                cwd=self._folder,
                env=inherited | _SETTINGS | places,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        self._stack.enter_context(process)
        self._stack.callback(process.kill)
        self._processes.append(process)
        return process

    def _pause(self) -> None:
        alive = any(process.poll() is None for process in self._processes)
        time.sleep(0.05)
        if time.monotonic() > self._deadline or not (alive or self._has_ended()):
            raise Error(f"The demo is stuck.\n{(self._folder / 'log').read_text()[-2000:]}")

    def _has_ended(self) -> bool:
        return any(row.ended for row in session(self._workspace).call(jobs.all_jobs))


def run_demo(report: Path) -> None:
    with local_errors(str(report.parent)):
        report.parent.stat()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="cmr-demo-")))
        stack.callback(close_sessions)
        say("First, a word count that nothing disturbs.")
        calm = _Demo(stack, folder / "calm", 0).checksum()
        say("Now the same job, slowed down, while its processes are killed.")
        run = _Demo(stack, folder / "chaos", 0.02)
        _wreak_havoc(run)
        chaotic = run.checksum()
        run.job.report(report)
    echo(f"Calm checksum:    {calm}\nChaotic checksum: {chaotic}\nReport: {report}")
    if chaotic != calm:
        raise Error("The answers differ. That is a bug in cmr: please report it.")


def _wreak_havoc(run: _Demo) -> None:
    victims = [("the script that submitted the job", run.submitter), ("worker 1", run.add_worker())]
    for number, tasks_done in enumerate((10, 28, 50), 2):
        run.until_done(tasks_done)
        victims.append((f"worker {number}", run.add_worker()))
        name, process = victims.pop(0)
        process.kill()
        say(f"  {tasks_done} tasks done: killed {name} (SIGKILL), and started worker {number}.")
