import random
import sys
import threading
from dataclasses import dataclass
from pathlib import Path

import pytest

import cmr


def ones(record):
    yield record, 1


def failure_of(dataset):
    with pytest.raises(cmr.JobFailedError) as caught:
        dataset.collect()
    assert cmr.last_job().state == "failed"
    return str(caught.value)


def test_an_error_shows_the_users_line_the_file_and_the_record():
    def parse(line):
        return 1 / int(line)

    Path("in.txt").write_text("1\n2\n0\n4\n")
    message = failure_of(cmr.read_text("in.txt").map(parse))
    assert "return 1 / int(line)" in message
    assert "ZeroDivisionError: division by zero" in message
    assert "in.txt, line 3" in message
    assert "record: '0'" in message
    assert str(Path(cmr.__file__).parent) not in message


def stop(*_):
    raise StopIteration


def leave(*_):
    sys.exit(0)


@pytest.mark.parametrize(("function", "name"), [(stop, "StopIteration"), (leave, "SystemExit")])
@pytest.mark.parametrize(
    "step",
    [
        lambda items, f: items.map(f),
        lambda items, f: items.filter(f),
        lambda items, f: items.flat_map(f),
        lambda items, f: items.map_reduce(f, combiner=sum),
        lambda items, f: items.map_reduce(ones, f),
        lambda items, f: items.map_reduce(ones, combiner=f),
        lambda items, f: items.map_reduce(ones, combiner=sum, partitioner=f),
    ],
)
def test_stopping_or_exiting_fails_the_job(step, function, name):
    cmr.configure(max_bad_records=5)
    assert name in failure_of(step(cmr.from_items([1]), function))


@pytest.mark.parametrize(
    ("mapper", "reducer", "advice"),
    [
        (lambda r: ["ab"], list, "must yield (key, value) pairs"),
        (lambda r: [("a", "b"), ("a", "b"), "ab"], list, "must yield (key, value) pairs"),
        (lambda r: [5], list, "must yield (key, value) pairs"),
        (lambda r: [(1, 2, 3)], list, "must yield (key, value) pairs"),
        (lambda r: (r, 1), list, "Use yield"),
        (lambda r: None, list, "Use yield"),
        (ones, lambda k, vs: (k, sum(vs)), "Use yield"),
        (ones, lambda k, vs: "text", "Use yield"),
        (ones, lambda k, vs: {k: 1}, "Use yield"),
    ],
)
def test_a_result_of_the_wrong_shape_is_explained(mapper, reducer, advice):
    assert advice in failure_of(cmr.from_items([1]).map_reduce(mapper, reducer))


def test_a_partitioner_decides_the_order_and_is_checked():
    numbers = cmr.from_items(range(9))
    placed = numbers.map_reduce(
        ones, combiner=sum, partitions=3, partitioner=lambda k, n: 2 - k // n
    )
    assert [key for key, _ in placed.collect()] == [6, 7, 8, 3, 4, 5, 0, 1, 2]
    stray = numbers.map_reduce(ones, combiner=sum, partitions=3, partitioner=lambda k, n: -1)
    assert "from 0 to 2" in failure_of(stray)


def test_what_is_printed_is_logged(workspace):
    assert cmr.from_items(["hello"]).map(print).collect() == [None]
    (log,) = (workspace / "jobs" / cmr.last_job().id / "logs").iterdir()
    assert log.read_text() == "hello\n"


def test_every_reader_sees_one_attempt_of_a_random_function(tmp_path):
    def draw(n):
        cmr.increment("draws")
        yield n, random.SystemRandom().random()
        if not (tried := tmp_path / f"tried-{n}").exists():
            tried.touch()
            raise OSError("once")

    drawn = cmr.from_items(range(4)).flat_map(draw)
    twice = drawn.union(drawn).map_reduce(lambda pair: [pair], lambda _, values: [list(values)])
    assert [a == b for a, b in twice.collect()] == [True] * 4
    assert cmr.last_job().counters == {"draws": 4}


def test_no_input_gives_an_empty_result():
    nothing = cmr.from_items([]).map_reduce(ones, combiner=sum, partitions=3)
    assert nothing.collect() == []
    assert nothing.head(2).count() == 0
    assert cmr.from_items([1]).filter(lambda _: False).map_reduce(ones, list).collect() == []


def test_a_step_keeps_the_values_of_its_own_round():
    numbers = cmr.from_items([0])
    for step in range(150):
        numbers = numbers.map(lambda n: n + step)  # noqa: B023
    assert numbers.collect() == [sum(range(150))]


def test_a_class_that_cannot_be_imported_crosses_the_shuffle():
    @dataclass
    class Box:
        n: int

    boxes = cmr.from_items([Box(1), Box(2)])
    found = boxes.map_reduce(lambda box: [(0, box)], lambda _, values: values).collect()
    assert found == [Box(1), Box(2)]


def test_a_function_that_will_not_pickle_names_the_variable():
    lock = threading.Lock()
    with pytest.raises(cmr.UsageError, match=r"uses `lock`.*per_process"):
        cmr.from_items([1]).map(lambda n: lock.locked())


def test_per_process_loads_once_in_each_process():
    model = cmr.per_process(lambda: random.SystemRandom().random())
    assert len(set(cmr.from_items(range(8)).map(lambda _: model()).collect())) <= 2


def test_current_file_is_known_only_before_a_shuffle():
    Path("a.txt").write_text("x\n")
    lines = cmr.read_text("a.txt")
    assert lines.map(lambda _: Path(cmr.current_file()).name).collect() == ["a.txt"]
    late = lines.map_reduce(ones, combiner=sum).map(lambda _: cmr.current_file())
    assert "After a shuffle" in failure_of(late)


def test_head_reads_little_more_than_it_must():
    def counted(n):
        cmr.increment("seen")
        return n

    cmr.configure(split_bytes=50)
    numbers = cmr.from_items(range(300)).map(counted)
    assert numbers.head(3).collect() == [0, 1, 2]
    assert cmr.last_job().counters == {"seen": 3}
    assert numbers.filter(lambda n: n % 100 == 99).head(5).collect() == [99, 199, 299]


def test_explain_lists_the_stages_and_runs_nothing(workspace):
    text = cmr.from_items([1]).map_reduce(ones, combiner=sum, partitions=3).explain()
    assert "mapper ones" in text
    assert "shuffle by key into 3 partitions" in text
    assert not (workspace / "scratch").exists()
