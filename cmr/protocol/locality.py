"""Which worker is offered a stored chunk first, so that its cache is likely to hold it."""

from collections import Counter
from collections.abc import Sequence
from hashlib import blake2b

from cmr.protocol.presence import WorkerRow


def offer(homes: Sequence[int | None], workers: Sequence[WorkerRow]) -> dict[str, list[int]]:
    """Share tasks out by their chunk numbers.

    Rendezvous hashing moves few chunks when a worker joins or leaves. A worker that has its
    share takes no more, or idle workers with cold caches would steal the excess.
    """
    chunks = sorted({home for home in homes if home is not None})
    slots = sum(worker.slots for worker in workers)
    room = Counter({worker.id: -(-len(chunks) * worker.slots // slots) for worker in workers})
    owners = {}
    for chunk in chunks:
        scores = {w: blake2b(f"{w}/{chunk}".encode(), digest_size=8).digest() for w in +room}
        owners[chunk] = max(scores, key=scores.__getitem__)
        room[owners[chunk]] -= 1
    offers: dict[str, list[int]] = {}
    for number, home in enumerate(homes):
        if home is not None:
            offers.setdefault(owners[home], []).append(number)
    return offers
