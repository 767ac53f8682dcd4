import pytest

from cmr.protocol.records import Attempt, Commit, Progress, Remainder, Result, TaskId
from cmr.protocol.time_left import TimeLeft
from cmr.task.gauge import Gauge
from cmr.worker.forecast import Forecast

NOW = 1000


def task(number, *path):
    return TaskId("job", 0, number, path)


def aged(seconds, progress=None):
    times = {"started": NOW - seconds, "until": NOW + 30}
    return Attempt(id="a", worker="w", epoch=0, progress=progress, **times)


def after(count, seconds):
    left = TimeLeft()
    for number in range(count):
        left.note(task(number), Commit(attempt="a", seconds=seconds))
    return left


@pytest.mark.parametrize(
    ("planned", "last", "expected"),
    [
        (4, aged(4), 6),
        (13, aged(4), 48),
        (4, aged(12), 3),
        (4, aged(40), None),
        (4, aged(40, Progress(1, 2, NOW + 30)), 30),
        (4, aged(40, Progress(1, 2, NOW - 1)), None),
        (104, aged(40), 520),
    ],
)
def test_a_stage_whose_tasks_took_ten_seconds(planned, last, expected):
    assert after(3, 10).of_stage(planned, {task(3): last}, 2, NOW) == expected


def test_before_any_commit_it_goes_by_the_running_tasks():
    assert TimeLeft().of_stage(5, {task(0): aged(10)}, 1, NOW) is None
    assert TimeLeft().of_stage(5, {task(0): aged(10, Progress(1, 4, NOW + 30))}, 1, NOW) == 190


def test_the_work_that_a_split_left_counts_for_its_peers_too():
    left, rest = TimeLeft(), Remainder(gate=0, cuts=(20, 60, 100), record_seconds=1)
    left.note(task(0), Commit(attempt="a", seconds=20, children=2, result=Result(remainder=rest)))
    assert left.of_stage(3, {}, 1, NOW) == 80 + 200
    left.note(task(0, 0), Commit(attempt="a", seconds=40))
    assert left.of_stage(3, {task(0, 1): aged(10)}, 1, NOW) == 30 + 200


def test_a_forecast_leaves_out_the_start_and_stops_when_the_task_does():
    forecast = Forecast(gauge := Gauge())
    forecast.look(50)
    assert forecast.report(50) is None
    gauge.records_done, gauge.records_expected = 1, 101
    forecast.look(60)
    gauge.records_done = 21
    assert forecast.report(70) == (21, 101, 110)
    assert forecast.report(80) == (21, 101, None)
