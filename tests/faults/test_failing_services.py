"""An outage, refused credentials and a full disk end in a retry or a clear error."""

from itertools import count
from pathlib import Path

import pytest

import cmr
from cmr.errors import UnavailableError
from cmr.services.embedded.sqlite import Database
from tests.conftest import python, until
from tests.faults.watching import TWO_ROUNDS_OUTPUT, WORKER, calls, gate, output, two_rounds
from tests.services.scripted import Reply, scripted_aws


@pytest.fixture
def break_services(monkeypatch):
    """Makes the next so many calls to the queues and the ledger fail."""
    monkeypatch.setattr("cmr.protocol.calls._PAUSES_SECONDS", [0.01] * 20)
    monkeypatch.setattr("cmr.worker.supervisor._PAUSE_SECONDS", 0.05)

    def for_calls(how_many):
        made, works = count(), Database.run

        def run(*args):
            if next(made) < how_many:
                raise UnavailableError("The services are down.")
            return works(*args)

        monkeypatch.setattr(Database, "run", run)
        return lambda: monkeypatch.setattr(Database, "run", works)

    return for_calls


def test_a_short_outage_is_ridden_out(tmp_path, break_services):
    cmr.configure(lease_seconds=1)
    Path("hold-last-0").touch()
    job = two_rounds(tmp_path).write_jsonl("out", wait=False)
    until(lambda: calls()["last-0"])
    break_services(20)
    Path("hold-last-0").unlink()
    job.wait()
    assert (output(), job.counters) == (TWO_ROUNDS_OUTPUT, {"mapped": 5})


def test_a_long_outage_ends_the_wait_and_not_the_job(tmp_path, break_services):
    cmr.configure(lease_seconds=1)
    Path("hold-a").touch()
    job = cmr.from_items(["a"]).map(gate(tmp_path)).write_text("out", wait=False)
    until(calls)
    mend = break_services(float("inf"))
    with pytest.raises(cmr.ServiceError, match="services are down"):
        job.wait()
    mend()
    Path("hold-a").unlink()
    job.wait()
    assert output() == ["a"]


def test_credentials_that_expire_fail_the_job_by_name(aws, aws_bucket, spawn):
    aws("s3").put_object(Bucket=aws_bucket.removeprefix("s3://"), Key="in.txt", Body=b"a\n")
    cmr.configure(slots=0)
    job = cmr.read_text(f"{aws_bucket}/in.txt").write_text("out", wait=False)
    with pytest.MonkeyPatch.context() as patch, scripted_aws(patch) as server:
        body = "<Error><Code>ExpiredToken</Code><Message>It has expired.</Message></Error>"
        server.answer(Reply(400, body))
        refused = spawn(*WORKER, "--slots", 1, AWS_ENDPOINT_URL_S3=server.url)
        with pytest.raises(cmr.JobFailedError, match="credentials"):
            job.wait()
        refused.terminate()
        refused.wait()
    assert not Path("out").exists()
    cmr.configure(slots=1)
    job.resume().wait()
    assert output() == ["a"]


@pytest.mark.parametrize(
    ("room_bytes", "line_bytes", "error"),
    [(4 << 20, 5 << 20, "File too large"), (150_000, 1, "workspace.sqlite")],
    ids=["store", "ledger"],
)
def test_a_full_disk_gives_a_clear_error_and_no_output(room_bytes, line_bytes, error):
    Path("job.py").write_text(
        "import cmr, cmr.protocol.calls, cmr.worker.supervisor as supervisor, resource\n"
        "supervisor._REFUSAL_SECONDS = 0\n"
        f"resource.setrlimit(resource.RLIMIT_FSIZE, ({room_bytes}, {room_bytes}))\n"
        f"cmr.from_items(range(4)).map(lambda _: 'x' * {line_bytes}).write_text('out')"
    )
    done = python("job.py", check=False, CMR_SLOTS=1)
    assert done.returncode == 1
    assert error in done.stderr
    assert "Traceback" not in done.stderr
    assert not Path("out/_SUCCESS").exists()
