import pytest

import cmr
from cmr.task.context import this_task


@pytest.mark.parametrize("max_bad_records", [0, 1])
def test_a_reducers_progress_counts_each_value_as_it_is_taken(max_bad_records):
    def progress(key, values):
        return [this_task().progress() for _ in values]

    cmr.configure(max_bad_records=max_bad_records)
    rounds = cmr.from_items(range(7)).map_reduce(lambda n: [(n % 2, n)], progress, partitions=1)
    assert rounds.collect() == [(done, 7) for done in range(1, 8)]
