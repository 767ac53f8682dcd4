import json
import os
from pathlib import Path

import pytest

from cmr.client.session import close_sessions, in_background, session
from cmr.protocol.view import JobView
from cmr.report.facts import Reporter
from tests.report import browser

HOSTILE = """</script><img src=x onerror="window.hacked=1"><!--$style\u2028[red]&amp;"""


@pytest.fixture(scope="session")
def tab(tmp_path_factory):
    if not browser.PROGRAM:
        assert not os.environ.get("CMR_TEST_NEEDS_BROWSER"), "Chromium is not on the PATH."
        pytest.skip("Chromium is not on the PATH.")
    with browser.chromium(tmp_path_factory.mktemp("profile")) as opened:
        yield opened


def facts_of(job):
    close_sessions(keep_processes=True)  # The script and its worker write up their last requests.
    view = session().call(JobView.open, job.id)
    return json.loads(json.dumps(in_background(Reporter(view).facts()).result()))


def files_below(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}
