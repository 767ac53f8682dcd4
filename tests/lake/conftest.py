import pytest

from cmr.client import actions
from tests.lake.tables import Delta, Iceberg
from tests.plan.inline import Inline


@pytest.fixture(params=[Delta, Iceberg], ids=["delta", "iceberg"])
def kind(request):
    return request.param


@pytest.fixture(autouse=True)
def _writes_in_this_process(request, monkeypatch):
    """A write gives the run, in place of a job."""

    def write(root, wait):
        run = Inline(None)
        run.stages = run.run(root)
        return run

    if "real_job" not in request.node.name:
        monkeypatch.setattr(actions, "write", write)
