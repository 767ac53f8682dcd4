import json
import os
import threading
from pathlib import Path

import pytest

from cmr.client.session import close_sessions, session
from cmr.report.dashboard import Dashboard
from tests.report import browser

HOSTILE = """</script><img src=x onerror="window.hacked=1"><!--$style\u2028[red]&amp;"""


@pytest.fixture(scope="session")
def tab(tmp_path_factory):
    if not browser.PROGRAM:
        assert not os.environ.get("CMR_TEST_NEEDS_BROWSER"), "Chromium is not on the PATH."
        pytest.skip("Chromium is not on the PATH.")
    with browser.chromium(tmp_path_factory.mktemp("profile")) as opened:
        yield opened


@pytest.fixture
def dashboard():
    with Dashboard(session, 0) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def page_of(dashboard, job):
    return dashboard.url.replace("/?", f"/jobs/{job.id}?")


def facts_of(job):
    close_sessions(keep_processes=True)  # The script and its worker write up their last requests.
    return json.loads(json.dumps(job.facts()))


def files_below(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}
