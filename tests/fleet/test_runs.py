"""Named and detached runs, and doctor and destroy."""

import os
from pathlib import Path

import polars as pl
import pytest

import cmr
import gridbatch_ops as gb
from cmr.client import naming
from cmr.client.session import close_sessions
from cmr.errors import UsageError
from cmr.fleet.provision import create_workspace
from cmr.services.aws.names import queue_prefix
from cmr.services.aws.s3 import S3Store
from tests.fleet.conftest import cli


def rerun():
    naming._runs.clear()


def job_count():
    return len(cli("jobs").stdout.splitlines())


def test_a_named_rerun_attaches_to_every_job_and_repeats_nothing():
    def script():
        drawn = cmr.from_items(range(3)).map(lambda _: os.urandom(4).hex())
        drawn.write_text("out")
        drawn.write_queue("queue")
        gb.from_frame(pl.DataFrame({"n": [1]})).save("t")
        gb.table("t").append(gb.from_frame(pl.DataFrame({"n": [2]})), token="once")
        gb.table("t").append(gb.from_frame(pl.DataFrame({"n": [3]})))
        return (
            drawn.collect(),
            cmr.read_queue("queue").count(),
            gb.table("t").collect()["n"].to_list(),
        )

    cmr.configure(name="nightly")
    first = script()
    assert first[1:] == (3, [1, 2, 3])
    jobs = job_count()
    rerun()
    assert script() == first
    assert job_count() == jobs
    rerun()
    with pytest.raises(UsageError, match="choose another name"):
        cmr.from_items(range(3)).write_text("elsewhere")


def test_a_named_rerun_resumes_a_job_that_failed(tmp_path):
    def script():
        return cmr.from_items([1]).map(lambda _: (tmp_path / "needed").read_text()).collect()

    cmr.configure(name="again")
    with pytest.raises(cmr.JobFailedError):
        script()
    Path("needed").write_text("here")
    rerun()
    assert script() == ["here"]
    assert job_count() == 1


def test_a_named_rerun_fills_a_local_folder_from_aws_again(on_aws):
    def script():
        rerun()
        cmr.from_items(["a"]).write_text("out")
        return [path.read_text() for path in Path("out").glob("part-*")]

    cmr.configure(name="fetch")
    assert script() == script() == ["a\n"]
    Path("out/_SUCCESS").unlink()
    assert script() == ["a\n"]
    assert Path("out/_SUCCESS").exists()
    assert job_count() == 1
    cmr.configure(name=None, detach=True)
    with pytest.raises(UsageError, match=r"cannot wait.*local folder"):
        cmr.from_items(["a"]).write_text("other")
    assert job_count() == 1


def test_a_detached_run_prints_ids_and_refuses_what_needs_a_wait(capsys):
    cmr.from_items(["old"]).write_text("out")
    gb.create_table("t", {"n": pl.Int64})
    cmr.configure(detach=True)
    capsys.readouterr()
    write = cmr.from_items(["new"]).write_text("out", overwrite=True)
    save = gb.from_frame(pl.DataFrame({"n": [1]})).save("t", overwrite=True)
    assert capsys.readouterr().out.split() == [write.id, save.id]
    for needy in (
        write.wait,
        cmr.from_items([1]).collect,
        cmr.from_items([1]).count,
        lambda: cmr.read_text("out").write_text("stale"),
        lambda: gb.table("t").write_csv("stale"),
    ):
        with pytest.raises(UsageError, match="cannot wait"):
            needy()
    assert (write.state, job_count()) == ("running", 3)
    cmr.configure(detach=None)
    write.wait()
    assert cmr.read_text("out").collect() == ["new"]


def test_cloud_workers_need_a_workspace_on_aws():
    cmr.configure(lambdas=1)
    with pytest.raises(UsageError, match="cmr init"):
        cmr.from_items([1]).count()


def test_doctor_runs_a_job_and_names_what_is_missing(aws, on_aws, monkeypatch):
    assert "counted 2,000 distinct words" in cli("-w", "folder", "doctor", "--run").stdout
    queue = queue_prefix(on_aws) + "reduce"
    aws("sqs").delete_queue(QueueUrl=aws("sqs").get_queue_url(QueueName=queue)["QueueUrl"])
    result = cli("doctor")
    (failure,) = (line for line in result.stdout.splitlines() if line.startswith("FAILED"))
    assert queue in failure
    assert result.exit_code == 1
    assert "cmr init" in cli("-w", f"{on_aws}-not", "doctor").stdout
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    assert "aws sso login" in cli("doctor").stdout


def test_destroy_empties_but_leaves_services_that_another_team_made(aws, on_aws):
    cmr.configure(detach=True)
    cmr.from_items([1]).write_queue("queue")
    assert "so they stay" in cli("destroy", "--yes").stderr
    assert list(S3Store().walk(on_aws)) == []
    create_workspace(on_aws)
    assert job_count() == 0


@pytest.mark.parametrize("where", ["embedded", "aws"])
def test_destroy_keeps_tables_until_told_otherwise(where, request, workspace, monkeypatch):
    bucket = f"new-{os.urandom(6).hex()}"
    if where == "aws":
        aws = request.getfixturevalue("aws")
        monkeypatch.setenv("CMR_WORKSPACE", f"s3://{bucket}")
        create_workspace(f"s3://{bucket}")
    gb.create_table("kept", {"n": pl.Int64}).append(pl.DataFrame({"n": [7]}))
    if where == "embedded":
        cmr.from_items([1]).count()
    assert "The stored tables kept stay" in cli("destroy", "--yes").stderr
    if where == "aws":
        create_workspace(f"s3://{bucket}")
    assert job_count() == 0
    assert gb.table("kept").preview()["n"].to_list() == [7]
    cli("destroy", "--yes", "--tables")
    close_sessions(keep_processes=True)
    if where == "aws":
        assert aws("s3").list_objects_v2(Bucket=bucket)["KeyCount"] == 0
    assert not workspace.exists()
    with pytest.raises(UsageError, match="no workspace"):
        cli("destroy", "--yes")
