"""How much work goes into one task. The submitter and the planners go by the same figures."""

from dataclasses import dataclass
from typing import Any

from cmr.errors import UsageError

MAX_PARTITIONS = 100_000
ONE_ROUND_SEGMENTS = 200_000
_SMALLEST_SPLIT_BYTES = 256 << 10
_LARGEST_SPLIT_BYTES = 430 << 20  # It fits one spill, under the budget of the default instance.
_TASKS_PER_SLOT = 4
_LOCAL_TASKS_PER_SLOT = 8  # There, a task costs only a millisecond.
_PARTITION_BYTES = 64 << 20
_LOCAL_PARTITION_BYTES = 8 << 20
_MANY_PARTITIONS = 64
_LARGEST_PARTITION_BYTES = 512 << 20
_LARGEST_SORTED_BYTES = 1 << 30
_LOCAL_SPILL_BYTES = 64 << 20
_REMOTE_SPILL_BYTES = 512 << 20
_BROADCAST_BYTES = 64 << 20


@dataclass(frozen=True)
class Sizing:
    slots: int
    """How many tasks are expected to run at once."""
    budget_bytes: int
    remote: bool
    stated_split_bytes: int | None = None
    one_round_segments: int = ONE_ROUND_SEGMENTS
    """A shuffle that would make more takes two rounds."""
    joining: bool = False
    """A join is far quicker if one side of each partition fits in memory."""

    def split_bytes(self, total_bytes: int) -> int:
        """Several tasks for each slot, so that a slow or late worker evens out."""
        each = _TASKS_PER_SLOT if self.remote else _LOCAL_TASKS_PER_SLOT
        even = total_bytes // (self.slots * each) + 1
        even += even // 16  # Or a file just over its share would be cut in two.
        chosen = min(max(even, _SMALLEST_SPLIT_BYTES), _LARGEST_SPLIT_BYTES)
        return self.stated_split_bytes or chosen

    def partitions(self, total_bytes: int, *, stored: bool = False) -> int:
        """Small ones suit the processor's caches, until their requests or their files cost more."""
        for_slots = min(2 * self.slots, total_bytes // self.split_bytes(total_bytes))
        best_bytes, largest_bytes = _PARTITION_BYTES, _LARGEST_PARTITION_BYTES
        if not self.remote:  # Requests are free, so spare the tasks a sort on disk.
            best_bytes = _PARTITION_BYTES if stored else _LOCAL_PARTITION_BYTES
            held_bytes = self.budget_bytes // (6 if self.joining else 12)  # Only its smaller side.
            largest_bytes = min(largest_bytes, max(held_bytes, best_bytes))
        elif not (stored or self.joining):  # They are sorted on disk anyway, and fewer cost less.
            largest_bytes = min(max(self.budget_bytes // 2, largest_bytes), _LARGEST_SORTED_BYTES)
        for_speed = min(total_bytes // best_bytes, _MANY_PARTITIONS)
        count = max(1, for_slots, for_speed, min(total_bytes // largest_bytes, MAX_PARTITIONS // 2))
        return count if count < self.slots else -(-count // self.slots) * self.slots

    def broadcast_bytes(self, probe_bytes: int) -> int:
        """Each slot reads a broadcast side once. That must be little, or less than a shuffle."""
        return min(max(_BROADCAST_BYTES, probe_bytes // self.slots), self.budget_bytes // 16)


def spill_bytes(budget_bytes: int, remote: bool) -> int:
    """On AWS every segment costs requests, so spills are as large as memory allows."""
    return min(budget_bytes // 5, _REMOTE_SPILL_BYTES if remote else _LOCAL_SPILL_BYTES)


def check_partitions(count: int | None, name: str) -> None:
    if count is not None and (type(count) is not int or not 1 <= count <= MAX_PARTITIONS):
        raise UsageError(
            f"{name} must be a whole number from 1 to {MAX_PARTITIONS:,}, not {count!r}."
        )


def check_count(n: Any, verb: str, least: int = 0) -> int:
    if not hasattr(n, "__index__") or n < least:
        raise UsageError(f"{verb} takes a whole number from {least}, not {n!r}.")
    return int(n)
