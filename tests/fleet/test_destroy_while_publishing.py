import pytest

import cmr
from cmr.client.session import session
from cmr.fleet.destroy import plan_removal
from cmr.protocol import jobs, presence


def test_destroy_stops_while_a_worker_may_still_commit(workspace):
    cmr.configure(slots=0)
    job = cmr.from_items([1]).write_text("out", wait=False)
    session().call(jobs.begin_publishing, session().call(jobs.get, job.id))
    worker = presence.WorkerRow(id="w", slots=1, joined=0, until=2e10)
    session().call(presence.announce, worker)

    def run_steps():
        for _, step in plan_removal(str(workspace), session, print, tables=False).steps:
            step()

    with pytest.raises(cmr.UsageError, match=f"Job {job.id} is committing"):
        run_steps()
    assert (workspace / "jobs" / job.id / "graph.json").exists()

    session().call(presence.leave, worker.id)
    run_steps()
    assert not (workspace / "jobs" / job.id / "graph.json").exists()
