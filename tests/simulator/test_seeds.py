"""Seeded storms. `scripts/simulate.py SEED` replays one, call by call."""

import tomllib

import pytest

from tests.conftest import ROOT, python
from tests.simulator.seeds import SCENARIOS, run_seed, scenario_of
from tests.simulator.weather import CALL_FAULTS, OTHER_FAULTS

SEEDS = range(400)


@pytest.mark.parametrize("scenario", SCENARIOS, ids=lambda scenario: scenario.__name__)
def test_the_answer_is_exact_in_any_weather(scenario):
    seeds = [seed for seed in SEEDS if scenario_of(seed) is scenario]
    assert seeds
    for seed in seeds:
        try:
            run_seed(seed)
        except Exception as error:
            error.add_note(f"To replay it: python scripts/simulate.py {seed}")
            raise


def test_every_kind_of_fault_strikes():
    struck = {fault for seed in SEEDS[:120] for fault in run_seed(seed).weather.struck}
    assert struck == {*CALL_FAULTS, *OTHER_FAULTS}


def test_a_seed_replays_exactly_in_any_process():
    program = (
        "from tests.simulator.seeds import SCENARIOS, run_seed\n"
        "for seed, scenario in enumerate(SCENARIOS): print(run_seed(seed, scenario).digest())"
    )
    here = [run_seed(seed, scenario).digest() for seed, scenario in enumerate(SCENARIOS)]
    assert len(set(here)) == len(here)
    assert python("-c", program, cwd=ROOT, PYTHONHASHSEED=1).stdout.split() == here


def test_each_rule_quotes_the_source_as_it_stands():
    """Or `scripts/mutate.py` could not remove it."""
    stale = []
    for name, rule in tomllib.loads((ROOT / "tests/simulator/rules.toml").read_text()).items():
        source = (ROOT / rule["file"]).read_text()
        for old, new in rule["edits"]:
            stale += [(name, old)] * (source.count(old) != 1)
            source = source.replace(old, new)
    assert not stale
