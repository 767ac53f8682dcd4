"""Seeded storms. `scripts/simulate.py SEED` replays one, call by call."""

import asyncio
from itertools import count, islice

import pytest

from tests.conftest import ROOT, python
from tests.simulator import table_scenarios
from tests.simulator.seeds import SCENARIOS, run_seed, scenario_of
from tests.simulator.weather import CALL_FAULTS, OTHER_FAULTS
from tests.simulator.world import simulate


@pytest.mark.parametrize("scenario", SCENARIOS, ids=lambda scenario: scenario.__name__)
def test_the_answer_is_exact_in_any_weather(scenario):
    seeds = (seed for seed in count() if scenario_of(seed) is scenario)
    for seed in islice(seeds, 2 * SCENARIOS[scenario] + 2):
        try:
            run_seed(seed)
        except Exception as error:
            error.add_note(f"To replay it: python scripts/simulate.py {seed}")
            raise


def test_stages_that_read_rows_again_agree_in_any_weather():
    for seed in range(20):
        run_seed(seed, table_scenarios.windows)


def test_every_kind_of_fault_strikes():
    spared = {*CALL_FAULTS, *OTHER_FAULTS}
    for seed in range(80):
        if spared:
            spared -= set(run_seed(seed).weather.struck)
    assert not spared


def test_a_seed_replays_exactly_in_any_process():
    program = (
        "from tests.simulator.seeds import SCENARIOS, run_seed\n"
        "for seed, scenario in enumerate(SCENARIOS): print(run_seed(seed, scenario).digest())"
    )
    here = [run_seed(seed, scenario).digest() for seed, scenario in enumerate(SCENARIOS)]
    assert len(set(here)) == len(here)
    assert python("-c", program, cwd=ROOT, PYTHONHASHSEED=1).stdout.split() == here


def test_an_error_that_nothing_awaits_fails_the_run():
    async def story(world):
        async def fail():
            raise ZeroDivisionError

        asyncio.get_running_loop().create_task(fail())
        await asyncio.sleep(1)

    with pytest.raises(AssertionError, match="never retrieved"):
        simulate(story)
