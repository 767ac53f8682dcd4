"""Run the fault simulator over a range of seeds.

python scripts/simulate.py 0 5000       seeds 0 to 4,999. Go on from the last line's number
python scripts/simulate.py 1234         one seed, with every call that it made

A process keeps about 120 MB for each 1,000 seeds, and slows down, so run a long range in pieces.
"""

import argparse
import gc
import os
import sys
import time
import traceback
from collections import Counter
from pathlib import Path

os.environ["POLARS_MAX_THREADS"] = "1"
sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from tests.simulator.seeds import run_seed, scenario_of

_REPORT_EVERY = 1000
_MOST_FAILURES = 10


def replay(seed):
    worlds = []
    try:
        run_seed(seed, worlds=worlds)
    finally:
        for event in worlds[0].trace:
            print(*filter(None, event))
        print(scenario_of(seed).__name__, worlds[0].weather.rates, worlds[0].digest())


def sweep(seeds):
    started = time.process_time()
    failed, faults, jobs, calls = [], Counter(), Counter(), 0
    gc.freeze()
    gc.set_threshold(50_000)
    for done, seed in enumerate(seeds, 1):
        name = scenario_of(seed).__name__
        jobs[name] += 1
        try:
            world = run_seed(seed)
        except Exception as error:
            failed.append(seed)
            print(
                f"Seed {seed} ({name}):", *traceback.format_exception(error, limit=-1), flush=True
            )
            if len(failed) == _MOST_FAILURES:
                break
        else:
            faults.update(world.weather.struck)
            calls += len(world.trace)
        if done % _REPORT_EVERY == 0:
            each = (time.process_time() - started) / done * 1000
            print(f"Up to {seed + 1:,}: {len(failed)} failed, {each:.0f} ms a seed", flush=True)
    print(f"Scenarios: {dict(jobs.most_common())}\nFaults: {dict(faults.most_common())}")
    print(f"{jobs.total():,} seeds, {calls:,} calls, {faults.total():,} faults. Failed: {failed}")
    return bool(failed)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Run the fault simulator.")
    parser.add_argument("first", type=int)
    parser.add_argument("stop", type=int, nargs="?", help="the seed after the last")
    arguments = parser.parse_args()
    if arguments.stop is None:
        replay(arguments.first)
    else:
        sys.exit(sweep(range(arguments.first, arguments.stop)))
