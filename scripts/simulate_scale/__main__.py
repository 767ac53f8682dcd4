"""Simulate a large shuffle on a large fleet, and fail if it misses a target.

    scripts/python -m scripts.simulate_scale [--memory]

The compiler, the workers, the protocol, the planners and the publishing are the real ones, on a
virtual clock with AWS's latencies. Planners are charged the processor time that they take here.
Only the bodies of map and reduce tasks are stubs, which take a modelled time and make modelled
requests. With --memory there is no fleet: each step that grows with the job is run alone.
"""

import argparse
import sys

from scripts.simulate_scale import fleet, memory

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--memory", action="store_true", help="measure each step's peak memory")
    parser.add_argument(
        "--bunched",
        action="store_true",
        help="make a shuffle's reads as early as a task could, and not evenly over its time",
    )
    parser.add_argument("--workers", type=int, default=1000)
    parser.add_argument("--slots", type=int, default=2)
    parser.add_argument("--terabytes", type=float, help="10, or 100 with --memory")
    parser.add_argument("--mb-per-second", type=float, default=20, help="of map and of reduce")
    options = parser.parse_args()
    options.terabytes = options.terabytes or (100 if options.memory else 10)
    print(f"Simulated: {vars(options)}", flush=True)
    missed = memory.measure(options) if options.memory else fleet.simulate(options)
    sys.exit("\n".join(missed) or None)
