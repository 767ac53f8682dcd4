from collections import Counter

from cmr.protocol.locality import offer
from cmr.protocol.presence import WorkerRow
from cmr.services.cache import CachingReader
from cmr.services.interfaces import Span
from cmr.services.routing import RoutingStore


def owners(count):
    workers = [WorkerRow(id=f"w{n}", slots=1, joined=0, until=0) for n in range(count)]
    return {task: w for w, tasks in offer(range(240), workers).items() for task in tasks}


def test_chunks_are_shared_evenly_and_mostly_stay_when_a_worker_leaves():
    before, after = owners(6), owners(5)
    assert set(Counter(before.values()).values()) == {40}
    assert sum(before[chunk] == after[chunk] for chunk in before) > 0.7 * 240


def test_the_cache_stays_within_its_limit(aws_bucket, tmp_path):
    store, metrics = RoutingStore(), Counter()
    files = {f"{aws_bucket}/{n}": bytes([n]) * 100 for n in range(6)}
    store.put_all(files.items())
    cache = CachingReader(store, tmp_path / "cache", 350)
    for _ in range(2):
        assert list(cache.get_all(map(Span, files), metrics)) == list(files.values())
        assert sum(file.stat().st_size for file in (tmp_path / "cache").iterdir()) == 300
    metrics.clear()
    list(cache.get_all([Span(f"{aws_bucket}/5")], metrics))
    assert metrics == {"cache_hit_bytes": 100}
