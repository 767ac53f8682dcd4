"""Measuring a task must not change it."""

import polars as pl
import pytest

from cmr.lake import writing
from cmr.protocol.records import Commit, Result
from cmr.report.totals import StageTotals
from cmr.shuffle.skew import KeySample
from cmr.task import execute
from cmr.task.activities import activity_of, users_stack
from tests.conftest import python

SAMPLING = """
import faulthandler, gc, sys, threading, time
from cmr.task import sampler
from cmr.task.gauge import Gauge

faulthandler.dump_traceback_later(20, exit=True)
sampler._INTERVAL_SECONDS = 0
sys.setswitchinterval(1e-6)

def run():
    end = time.monotonic() + 0.5
    while time.monotonic() < end:
        step()
"""


def sampled(code):
    python("-c", f"{SAMPLING}{code}\nsampler.Sampler(Gauge()).during(run, profile=False)")


def test_a_functions_variables_end_with_it():
    sampled("""
import weakref

def call():
    variable = set()
    time.sleep(0)
    return weakref.ref(variable)

def step():
    assert call()() is None
""")


def test_a_collection_cannot_deadlock_a_sample():
    sampled("""
gc.set_threshold(20)

def step():
    cycle = [threading.local()]
    cycle.append(cycle)
    del cycle
    time.sleep(0)
""")


def call(module, file="elsewhere.py"):
    return compile("", file, "exec"), {"__name__": module}, 1


@pytest.mark.parametrize(
    ("inside", "activity"),
    [(["sqlalchemy", "pyiceberg"], "writing"), (["pyiceberg", "mine"], "function <module>")],
)
def test_a_librarys_dependency_is_not_the_users_code(inside, activity):
    stack = [*map(call, inside), call(writing.__name__, writing.__file__)]
    assert activity_of(stack) == activity
    assert bool(users_stack(stack)) == (activity != "writing")


def test_the_command_that_started_the_process_is_not_the_users_code():
    stack = [call("importlib"), call(execute.__name__, execute.__file__), call("__main__")]
    assert (activity_of(stack), users_stack(stack)) == ("starting", None)


def test_the_time_of_an_older_releases_task_is_not_put_down_to_its_start():
    totals = StageTotals()
    for text in ('{"format":1}', Result().dump()):
        totals.add(Commit(attempt="a", seconds=9), Result.load(text))
    assert totals.seconds == {"unsampled": 9, "starting": 9}


def test_keys_that_cannot_be_named_are_tried_once():
    tried = []
    sample = KeySample(lambda frame: tried.append(frame) or 1 / 0, 4, 1)
    for _ in range(2):
        sample.add(pl.DataFrame({"k": [0] * 9}), pl.Series([0] * 9))
    assert (len(tried), sample.heaviest()) == (1, [])
