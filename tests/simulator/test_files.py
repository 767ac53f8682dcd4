from tests.simulator import file_scenarios
from tests.simulator.seeds import run_seed


def test_each_file_is_the_winners_in_any_weather():
    for seed in range(12):
        run_seed(seed, file_scenarios.files_over_files)


def test_a_job_does_not_refuse_its_own_files_in_any_weather():
    for seed in range(4):
        run_seed(seed, file_scenarios.files_in_an_empty_folder)
