"""A small job with a known answer, for `cmr doctor --run`."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import cmr
from cmr.client.session import session
from cmr.errors import DataError
from cmr.fleet.doctor import Finding
from cmr.settings import current_settings


def self_check() -> Finding:
    lines = [f"{number % 7} {number % 101} {number}" for number in range(2000)]
    with _stopping_new_fleets() if current_settings().wants_fleet else nullcontext():
        counts = cmr.from_items(lines).map_reduce(_words, combiner=sum, partitions=3).collect()
    job = cmr.last_job()
    if sorted(counts) != sorted(Counter(" ".join(lines).split()).items()):
        raise DataError(f"Job {job.id} gave the wrong counts. Please report this as a bug.")
    return Finding("ok", "job", f"{job.id} counted {len(counts):,} distinct words exactly")


@contextmanager
def _stopping_new_fleets() -> Iterator[None]:
    fleets = session().fleets
    before = fleets.ids()
    try:
        yield
    finally:
        if new := (fleets.account.fleets_asked_for & fleets.ids()) - before:
            fleets.stop(sorted(new))


def _words(line: str) -> Iterator[tuple[str, int]]:
    for word in line.split():
        yield word, 1
