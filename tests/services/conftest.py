import asyncio

import pytest

from cmr.services.workspace import open_workspace


@pytest.fixture(params=["embedded", "aws"])
def location(request, tmp_path):
    """Where a new workspace is, for each implementation of the services."""
    if request.param == "aws":
        return request.getfixturevalue("aws_workspace")
    return str(tmp_path / "workspace")


@pytest.fixture
def run():
    """Runs coroutines on one event loop, which lasts for the test."""
    with asyncio.Runner() as runner:
        yield runner.run


@pytest.fixture
def workspace(location, run):
    opening = open_workspace(location)
    yield run(opening.__aenter__())
    run(opening.__aexit__(None, None, None))
