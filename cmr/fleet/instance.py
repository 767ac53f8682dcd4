"""One EC2 instance's part in sizing its fleet. `scaling` decides, and this reads and acts."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

from cmr.errors import AccessError, Error
from cmr.fleet import records, scaling
from cmr.fleet.records import FleetRow, scaling_key, upgrade_advice
from cmr.fleet.scaling import Capacity, ScalingRow
from cmr.services.records import read, update
from cmr.services.workspace import Workspace

_MAX_POLL_SECONDS = 10
_FRESH_SECONDS = 10


class AutoScaling(Protocol):
    """The fleet's group. Calls block."""

    def describe(self) -> Capacity | None: ...

    def set_desired(self, size: int) -> None: ...


class Workload(Protocol):
    """The workspace's jobs, as this instance's worker sees them."""

    async def is_needed(self) -> bool:
        """Whether a running job may have a task for such a worker, now or later."""

    async def is_idle(self) -> bool: ...

    async def load(self, fleet: FleetRow) -> float:
        """How many instances the tasks that are ready or running would fill."""


class Instance:
    def __init__(
        self,
        workspace: Workspace,
        fleet: str,
        instance: str,
        group: AutoScaling,
        work: Workload,
        idle_seconds: float,
        say: Callable[[str], None],
    ) -> None:
        self._workspace, self._fleet, self._id = workspace, fleet, instance
        self._group, self._work, self._idle_seconds, self._say = group, work, idle_seconds, say
        self._may_scale = True

    async def until_unneeded(self) -> None:
        now = self._workspace.now
        needed = now()
        while True:
            await asyncio.sleep(min(_MAX_POLL_SECONDS, self._idle_seconds / 4))
            polled_at = now()
            with suppress(Error):
                if await self._work.is_needed():
                    needed = now()
                    if await self._poll():
                        return self._say("The fleet has more instances than its jobs can use now.")
                else:
                    await self._change(lambda row: scaling.resign(row, self._id))
            if polled_at - needed >= self._idle_seconds:
                return self._say(f"This worker has had no job for {self._idle_seconds:g} s.")

    async def needs_replacing(self) -> bool:
        """Asked last, since a job may have come, or the scaler gone, while it was leaving."""
        with suppress(Error):
            scaler = (await self._row()).scaler_at(self._workspace.now())
            return scaler in (None, self._id) and await self._work.is_needed()
        return False

    async def _poll(self) -> bool:
        """Whether this instance is to leave."""
        row, now = await self._row(), self._workspace.now
        if row.admits_scaler(self._id, now()):
            if self._may_scale:
                await self._scale()
        elif scaling.leave(row, self._id, now()) != row and await self._work.is_idle():
            row = await self._change(lambda old: scaling.leave(old, self._id, now()))
        return self._id in row.leaving

    async def _scale(self) -> None:
        if not (fleet := await records.find(self._workspace, self._fleet)):
            return
        load, now = await self._work.load(fleet), self._workspace.now
        # Last, since a desired capacity that is set from a stale one could end busy instances.
        described_at = now()
        if not (group := await self._describe()):
            return
        row = await self._change(
            lambda old: scaling.scale(old, self._id, fleet, group, load, self._idle_seconds, now())
        )
        is_fresh = now() - described_at < _FRESH_SECONDS
        if is_fresh and row.scaler_at(now()) == self._id and row.desired > group.desired:
            self._say(f"Growing the fleet from {group.desired} instances to {row.desired}.")
            try:
                await asyncio.to_thread(self._group.set_desired, row.desired)
            except Error as error:
                self._say(f"The fleet did not grow. {error}")

    async def _describe(self) -> Capacity | None:
        try:
            return await asyncio.to_thread(self._group.describe)
        except AccessError as error:  # With no scaler, no instance leaves while there is a job.
            self._may_scale = False
            advice = upgrade_advice(self._workspace.url)
            self._say(f"The fleet will not shrink, since it could not grow again. {error} {advice}")
            return None

    async def _row(self) -> ScalingRow:
        key = scaling_key(self._fleet)
        return await read(self._workspace.ledger, key, ScalingRow) or ScalingRow()

    async def _change(self, change: Callable[[ScalingRow], ScalingRow]) -> ScalingRow:
        def changed(stored: ScalingRow | None) -> ScalingRow | None:
            new = change(old := stored or ScalingRow())
            return None if new == old else new

        key = scaling_key(self._fleet)
        return await update(self._workspace.ledger, key, ScalingRow, changed) or ScalingRow()
