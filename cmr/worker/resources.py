"""A worker's cores, GPUs and memory, as the steps that state their needs take turns with them."""

import os
from collections.abc import Sequence
from math import ceil
from pathlib import Path
from typing import Self

from cmr.host import host_cores, host_memory_bytes
from cmr.protocol.records import Resources
from cmr.protocol.resources import ROUNDING, room_for
from cmr.task.request import Grant

VISIBLE_DEVICES = "CUDA_VISIBLE_DEVICES"


class ResourcePool:
    def __init__(self, cpus: int = 0, devices: Sequence[str] = (), memory_bytes: int = 0) -> None:
        self.has = Resources(cpus=cpus, gpus=len(devices), memory_bytes=memory_bytes)
        self._devices, self._grants = devices, list[Grant]()

    @classmethod
    def of_this_host(cls, slots: int, gpus: int | None) -> Self:
        """A worker with more slots than cores is taken at its word."""
        return cls(max(slots, host_cores()), _devices(gpus), host_memory_bytes())

    @property
    def free(self) -> Resources:
        taken = [grant.needs for grant in self._grants]
        return Resources(**{n: has - sum(getattr(t, n) for t in taken) for n, has in self.has})

    def take(self, needs: Resources) -> Grant | None:
        """`None` if that is not free. A share of a GPU goes on the fullest that has room for it."""
        shares = dict.fromkeys(self._devices, 1.0)
        for taken, devices in self._grants:
            for device in devices or ():
                shares[device] -= min(taken.gpus, 1) if taken else 0
        fitting = [d for d, share in shares.items() if share + ROUNDING >= min(needs.gpus, 1)]
        chosen = sorted(fitting, key=shares.__getitem__)[: ceil(needs.gpus)]
        if len(chosen) < needs.gpus or not room_for(needs, self.free):
            return None
        self._grants.append(grant := Grant(needs, tuple(chosen)))
        return grant

    def give_back(self, grant: Grant) -> None:
        self._grants = [other for other in self._grants if other is not grant]


def _devices(count: int | None) -> list[str]:
    """The GPUs that this process may see. A larger `count` adds made-up ones, for tests."""
    if (listed := os.environ.get(VISIBLE_DEVICES)) is None:
        found = [str(n) for n, _ in enumerate(Path("/dev").glob("nvidia[0-9]*"))]
    else:
        found = [name for name in map(str.strip, listed.split(",")) if name not in ("", "-1")]
    return list(dict.fromkeys([*found, *map(str, range(count or 0))]))[:count]
