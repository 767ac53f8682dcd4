"""Whose task runs in whose process, and what one job can leave for the next."""

import decimal
import json
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import polars as pl
import psutil
import pytest

import cmr
import gridbatch_ops as gb
from cmr.client.session import session
from cmr.protocol import jobs
from tests.conftest import python, script, until
from tests.faults.watching import WORKER, calls, gate, output


def once(function):
    return cmr.from_items([0]).map(lambda _: function()).collect()[0]


def test_nothing_that_a_job_does_to_its_process_reaches_the_next():
    def look():
        os.umask(mask := os.umask(0))
        return [
            *(os.getcwd(), os.getenv("LEFT"), mask, list(sys.path), json.dumps([1])),
            *(decimal.getcontext().prec, signal.getsignal(signal.SIGUSR1), os.nice(0)),
            threading.active_count(),
        ]

    def meddle():
        os.chdir("/")
        os.environ["LEFT"] = "behind"
        os.umask(0o077)
        os.nice(3)
        sys.path.append("elsewhere")
        json.dumps = lambda _: "patched"
        decimal.getcontext().prec = 2
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)
        threading.Thread(target=time.sleep, args=[100]).start()

    cmr.configure(slots=1)
    before = once(look)
    once(meddle)
    assert once(look) == before


def test_a_job_keeps_the_variables_that_it_was_started_with(monkeypatch):
    cmr.configure(slots=1)
    started = []
    for day in "123":
        monkeypatch.setenv("DAY", day)
        days = cmr.from_items(range(3)).map(lambda _: time.sleep(0.05) or os.environ["DAY"])
        started.append(days.write_text(day, wait=False))
    for day, job in zip("123", started, strict=True):
        job.wait()
        assert output(day) == [day] * 3


@pytest.mark.parametrize("shared", [False, True])
def test_per_process_loads_once_among_threads_and_is_freed_with_its_job(spawn, shared):
    class Model:
        def __init__(self):
            time.sleep(0.1)
            self.pid = os.getpid()

        def __del__(self):
            Path("freed").touch()

    def load_together():
        with ThreadPoolExecutor(8) as pool:
            loaded = list(pool.map(lambda _: model(), range(8)))
        return len(set(map(id, loaded))), loaded[0].pid

    if shared:
        cmr.configure(slots=0)
        spawn(*WORKER, "--lease-seconds", 1)
    model = cmr.per_process(Model)
    distinct, pid = once(load_together)
    assert distinct == 1
    until(lambda: Path("freed").exists() and not psutil.pid_exists(pid), seconds=10)


@pytest.mark.parametrize("ending", ["sys.exit(3)", "1 / 0", "'from the copy'"])
def test_a_forked_copy_neither_answers_nor_writes(ending):
    def forks(number):
        if not (pid := os.fork()):
            return eval(ending, {"sys": sys})
        if "copy" in ending:
            time.sleep(0.05)
            return number
        return number, os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

    cmr.configure(max_bad_records=9, split_bytes=1)
    codes = {"sys.exit(3)": 3, "1 / 0": 1}
    wanted = [(n, codes[ending]) if ending in codes else n for n in range(6)]
    assert cmr.from_items(range(6)).map(forks).collect() == wanted
    assert (cmr.last_job().skipped, cmr.last_job().status().retries) == ([], 0)


def test_a_function_may_use_a_pool_of_processes():
    def spread():
        import multiprocessing

        with multiprocessing.get_context("fork").Pool(2) as pool:
            return pool.map(abs, [-1, -2])

    assert once(spread) == [1, 2]


def test_processes_draw_their_own_random_numbers():
    def draw():
        import random

        import numpy as np

        return random.random(), np.random.random()

    draws = [once(draw) for _ in range(4)]
    assert len({number for pair in draws for number in pair}) == 8


def test_the_fork_server_has_never_run_polars():
    """Polars' threads would be missing from every fork, which would then hang."""
    once(lambda: [__import__(f"cmr.connectors.{name}") for name in ("csv", "parquet", "jsonl")])
    gb.from_frame(pl.DataFrame({"n": [1]})).group_by("n").agg(pl.len()).map(dict).save("t")
    server = once(os.getppid)
    names = [path.read_text() for path in Path(f"/proc/{server}/task").glob("*/comm")]
    assert names
    assert not [name for name in names if name.startswith(("polars-0", "tokio", "async"))]


def test_where_forks_are_unsafe_each_process_starts_afresh():
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text(
        "import sys\n"
        "if 'fork_server' in ' '.join(sys.orig_argv):\n"
        "    import cmr.worker.fork_server as server\n"
        "    server._MUST_EXEC = True\n"
    )
    code = "print(cmr.from_items([0]).map(lambda _: 'worker.child' in sys.orig_argv[3]).collect())"
    assert python(script(code), PYTHONPATH="site").stdout == "[True]\n"


@pytest.mark.parametrize("where", ["folder", "aws"])
def test_two_scripts_keep_to_their_own_jobs_and_agree_on_hash(spawn, request, where):
    if where == "aws":
        request.getfixturevalue("on_aws")
    name = script("""
        def look(_):
            open(os.environ["REGION"], "w").close()
            while not (os.path.exists("eu") and os.path.exists("us")):
                time.sleep(0.01)
            return os.environ["REGION"], hash("text")
        print(*set(cmr.from_items(range(12)).map(look).collect()))
    """)
    both = [spawn(name, REGION=region, CMR_SPLIT_BYTES=1) for region in ("eu", "us")]
    (eu, first), (us, second) = (eval(process.communicate()[0]) for process in both)
    assert (eu, us, first) == ("eu", "us", second)


@pytest.mark.parametrize("where", ["folder", "aws"])
def test_a_rerun_takes_over_from_a_killed_script_and_runs_none_of_its_backlog(
    spawn, request, tmp_path, where
):
    out = f"{request.getfixturevalue('on_aws')}/out" if where == "aws" else "out"
    name = script(f"""
        def slow(n):
            open("begun", "a").write("x")
            time.sleep(100)
        cmr.from_items(range(40)).map(slow).write_text({out!r})
    """)
    dead = spawn(name, CMR_SPLIT_BYTES=1, CMR_SLOTS=1)
    until(Path("begun").exists)
    with pytest.raises(cmr.UsageError, match="still writing"):
        cmr.from_items([1]).write_text(out)
    dead.kill()
    until(lambda: psutil.Process(dead.pid).status() == psutil.STATUS_ZOMBIE)
    assert cmr.from_items([1, 2]).count() == 2
    rerun = python(script(f"cmr.from_items(['new']).write_text({out!r})"))
    assert f"over from job {session().call(jobs.all_jobs)[0].id}" in rerun.stderr
    assert (cmr.read_text(out).collect(), Path("begun").read_text()) == (["new"], "x")


def test_a_shared_worker_takes_jobs_in_turn(spawn, tmp_path):
    through = gate(tmp_path)
    cmr.configure(slots=0, split_bytes=1)
    spawn(*WORKER, "--slots", 1)
    large = cmr.from_items(range(1000)).map(lambda _: time.sleep(0.02) or through("large"))
    job = large.write_text("out", wait=False)
    until(calls)
    small = cmr.from_items(["a", "b", "a"]).map_reduce(lambda w: [(w, 1)], combiner=sum)
    assert dict(small.collect()) == {"a": 2, "b": 1}
    assert calls()["large"] < 500
    job.cancel()


def test_caches_travel_and_the_first_jobs_may_start_from_threads():
    name = script("""
        import functools
        from concurrent.futures import ThreadPoolExecutor

        @functools.lru_cache(maxsize=None)
        def fib(n):
            return n if n < 2 else fib(n - 1) + fib(n - 2)

        class Rates:
            @functools.cached_property
            def base(self):
                return 1

            @functools.cache
            def of(self, n):
                return self.base * fib(n)

        def job(n):
            return cmr.from_items([n]).map(lambda n: Rates().of(n)).map(fib).collect()[0]

        print(list(ThreadPoolExecutor(4).map(job, [3, 5, 6, 11])))
    """)
    assert python(name).stdout == "[1, 5, 21, 1779979416004714189]\n"


async def _later(*_):
    return False


@pytest.mark.parametrize(
    "action",
    [
        lambda items: items.map(lambda n: _later(n)).count(),
        lambda items: items.filter(lambda n: _later(n)).count(),
        lambda items: items.filter(lambda n: (yield False)).count(),
        lambda items: items.flat_map(lambda n: _later(n)).count(),
        lambda items: items.map(lambda n: (n, _later(n))).write_text("out"),
        lambda items: gb.from_dataset(items).map(lambda row: {"v": _later(row)}).count(),
    ],
)
def test_a_coroutine_is_never_taken_for_a_result_or_a_bad_record(action):
    cmr.configure(max_bad_records=5)
    with pytest.raises(cmr.JobFailedError, match=r"coroutine|not yield"):
        action(cmr.from_items([{"n": 1}]))


def test_a_frame_is_appended_by_the_same_hash_as_tasks_use():
    words = pl.DataFrame({"w": [f"w{n}" for n in range(40)]})
    table = gb.create_table("t", words.schema, by="w", partitioner=lambda w, n: hash(w) % n)
    table.append(words)
    assert table.join(gb.from_frame(words).distribute(like=table)).count() == 40


def test_what_a_script_changes_in_its_modules_travels_and_what_is_the_hosts_does_not():
    script(
        """
        import threading, types
        RATE, PID = 1, os.getpid()
        LIMITS = {"a": 1}
        NAMES = []
        mode = "plain"
        settings = types.SimpleNamespace(depth=1)
        _lock = None

        def set_up(name):
            global mode, _lock
            mode, _lock = name, threading.Lock()

        def look(_):
            return RATE, LIMITS, NAMES, mode, settings.depth, _lock, PID == os.getpid()
        """,
        "config.py",
    )
    script(
        "from config import NAMES, look\nNAMES.append('x')\nsee = lambda n: look(n)", "plugin.py"
    )
    name = script("""
        import config, plugin
        from config import settings
        config.RATE = 2
        config.LIMITS.update(b=2)
        config.set_up("fancy")
        settings.depth = 3
        print(cmr.from_items([0]).map(plugin.see).collect())
    """)
    assert python(name).stdout == "[(2, {'a': 1, 'b': 2}, ['x'], 'fancy', 3, None, True)]\n"


def test_a_function_has_its_scripts_arguments_but_not_its_random_numbers():
    name = script("""
        import resource
        from random import random
        from numpy.random import rand
        resource.setrlimit(resource.RLIMIT_NOFILE, (2048, 2048))
        many = [open(os.devnull) for _ in range(1100)]
        drawn = cmr.from_items([0]).map(lambda _: (sys.argv[1], random(), rand()))
        print(*(len(set(values)) for values in zip(*drawn.collect(), *drawn.collect())))
        print(drawn.collect()[0][0])
    """)
    assert python(name, "given").stdout == "1 2 2\ngiven\n"


def test_jobs_that_take_turns_keep_what_they_have_loaded():
    model = cmr.per_process(lambda: cmr.increment("loads"))
    cmr.configure(slots=1, split_bytes=1)
    numbers = cmr.from_items(range(4)).map(lambda _: model() or time.sleep(0.02))
    started = [numbers.write_text(str(number), wait=False) for number in range(8)]
    assert [job.wait().counters for job in started] == [{"loads": 1}] * 8
