"""Cancel, resume, Ctrl-C and gc, from Python and from the command line."""

import re
import signal
from pathlib import Path

import pytest

import cmr
from tests.conftest import command, until
from tests.faults.watching import TWO_ROUNDS_OUTPUT, calls, output, two_rounds


@pytest.mark.parametrize("by", ["python", "command"])
def test_a_cancelled_job_goes_on_across_its_shuffles(tmp_path, by):
    Path("hold-middle-3").touch()
    job = two_rounds(tmp_path).write_jsonl("out", wait=False)
    until(lambda: job.status().tasks_done == 9 and calls()["middle-3"])
    job.cancel() if by == "python" else command("cancel", job.id)
    with pytest.raises(cmr.JobFailedError, match=f"cmr resume {job.id}"):
        job.wait()
    assert not Path("out").exists()
    before = calls()
    Path("hold-middle-3").unlink()
    job.resume().wait() if by == "python" else command("resume", job.id)
    assert set(calls() - before) <= {"middle-3", *(f"last-{key}" for key in range(5))}
    assert (output(), job.counters) == (TWO_ROUNDS_OUTPUT, {"mapped": 5})


def test_a_failed_job_can_be_resumed_until_gc_takes_it(tmp_path, workspace):
    def needing(name):
        return two_rounds(tmp_path).map(lambda pair: Path(name).read_text() or pair)

    failed = []
    for name in ("mended", "never"):
        with pytest.raises(cmr.JobFailedError, match="FileNotFoundError"):
            needing(name).write_jsonl(f"out-{name}")
        failed.append(cmr.last_job())
    assert "Removed 0 jobs" in command("gc").stdout
    Path("mended").touch()
    failed[0].resume().wait()
    assert output("out-mended") == TWO_ROUNDS_OUTPUT
    assert calls()["map-0"] == calls()["middle-0"] == 2  # Once for each job.

    assert "Removed 2 jobs" in command("gc", "--older-than-days", 0).stdout
    assert not [*workspace.glob("scratch/*/*"), *workspace.glob("jobs/*/*")]
    assert output("out-mended") == TWO_ROUNDS_OUTPUT
    with pytest.raises(cmr.UsageError, match="no job"):
        failed[1].resume()


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_interrupting_a_script_cancels_its_job_and_says_how_to_resume(spawn, stop):
    Path("job.py").write_text(
        "import cmr, signal, time\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell may have ignored it.\n"
        "cmr.from_items([1]).map(lambda _: (open('begun', 'w'), time.sleep(100))).collect()"
    )
    script = spawn("job.py")
    until(Path("begun").exists)
    script.send_signal(stop)
    _, said = script.communicate(timeout=30)
    assert script.returncode != 0
    assert "Traceback" not in said
    assert cmr.attach(re.search(r"cmr resume (\S+)", said)[1]).state == "cancelled"
