import gc
import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from cmr import settings as cmr_settings
from cmr.client.session import close_sessions
from cmr.protocol import attempts
from cmr.shipping import modules
from cmr.worker import child
from cmr.worker.slots import Slots

pytest_plugins = ["tests.emulator"]

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")

ROOT = Path(__file__).parents[1]
_MOST_FORK_SERVERS = 4
_collected = {}  # Holding each module keeps its id from reuse.


@pytest.hookimpl(wrapper=True, optionalhook=True)
def pytest_xdist_auto_num_workers():
    """One more than the cores, since tests spend a quarter of their time waiting."""
    return (yield) + 1


def pytest_collection_finish():
    """By now moto and the rest are loaded, and each full collection would walk them all."""
    gc.freeze()
    gc.set_threshold(20_000)
    _collected.update({id(module): module for module in sys.modules.values()})


@pytest.fixture(autouse=True)
def _without_other_tests(request, monkeypatch):
    """A job ships its test's module and what that imports. Otherwise it would ship every test."""
    own, is_local = request.module, modules._is_local_module
    monkeypatch.setattr(
        modules, "_is_local_module", lambda m: (m is own or id(m) not in _collected) and is_local(m)
    )


@pytest.fixture(scope="session", autouse=True)
def _warm_fork_servers():
    """Tests switch between a few settings, each with a server that takes a second to start."""
    close, in_use = Slots._close_unused_servers, child.packages_in_use

    def close_if_many(slots):
        if len(slots._servers) >= _MOST_FORK_SERVERS:
            close(slots)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Slots, "_close_unused_servers", close_if_many)
        patch.setattr(child, "packages_in_use", lambda: [*in_use(), "tests.preload"])
        yield


@pytest.fixture(autouse=True)
def _on_its_own(request, tmp_path, monkeypatch, _no_real_aws):
    """Each test runs in a folder of its own, with the default workspace and two slots."""
    for name in [name for name in os.environ if name.startswith("CMR_")]:
        if not name.startswith("CMR_TEST_"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("CMR_SLOTS", "2")
    monkeypatch.setattr(cmr_settings, "_configured", {})
    monkeypatch.chdir(tmp_path)
    if request.path.parent.name != "simulator":  # Where waiting is not free.
        monkeypatch.setattr(attempts, "PAUSES_SECONDS", (0,))
        monkeypatch.setattr(attempts, "PAUSES_FOR_A_SERVICE_SECONDS", (0,))
    yield
    close_sessions(keep_processes=True)


@pytest.fixture
def workspace(tmp_path):
    return tmp_path / ".cmr"


@pytest.fixture
def on_aws(aws_workspace, monkeypatch):
    """Makes a new workspace on the emulator the default one."""
    monkeypatch.setenv("CMR_WORKSPACE", aws_workspace)
    return aws_workspace


@pytest.fixture
def spawn():
    """Starts `python ARGS`, and kills whatever is still running when the test ends."""
    started = []

    def start(*args, cwd=None, **variables):
        process = subprocess.Popen(
            [sys.executable, *map(str, args)],
            cwd=cwd,
            env=os.environ | {name: str(value) for name, value in variables.items()},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        started.append(process)
        return process

    yield start
    for process in started:
        process.kill()
        process.communicate()


def python(*args, check=True, cwd=None, **variables):
    done = subprocess.run(
        [sys.executable, *map(str, args)],
        cwd=cwd,
        env=os.environ | {name: str(value) for name, value in variables.items()},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert not check or done.returncode == 0, done.stderr
    return done


def command(*args, **options):
    return python("-m", "cmr", *args, **options)


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "It never happened."
        time.sleep(0.02)
    return found


def script(code, name="job.py"):
    """Saves a user's script in the test's folder."""
    prelude = "import os, sys, time\nimport cmr, gridbatch_ops as gb, polars as pl\n"
    Path(name).write_text(prelude + textwrap.dedent(code))
    return name
