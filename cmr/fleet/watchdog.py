"""Noticing that nobody is left to run a job, so that a script which waits for it does not hang."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property

from cmr.errors import Error, UnfitWorkerError
from cmr.fleet import activities, concurrency, needs, records
from cmr.fleet.fleets import Fleets
from cmr.fleet.records import FleetRow
from cmr.protocol import jobs, presence, resources
from cmr.protocol.presence import WorkerRow
from cmr.protocol.records import Stage
from cmr.protocol.view import JobView
from cmr.task.request import Access

_INTERVAL_SECONDS = 10


class Watchdog:
    def __init__(
        self,
        access: Access,
        fleets: Fleets,
        job: str,
        expected: Sequence[FleetRow],
        say: Callable[[str], None],
    ) -> None:
        self._access, self._job, self._expected, self._say = access, job, expected, say
        self._fleets = fleets
        self._due = time.monotonic() + _INTERVAL_SECONDS
        self._reported: set[str] = set()

    def check(self) -> None:
        """For a waiting script to call often. It raises once nobody is left to run the job."""
        if time.monotonic() < self._due:
            return
        self._due, job = time.monotonic() + _INTERVAL_SECONDS, self._job
        workers = self._access.call(presence.live_workers, job)
        reasons = {worker.declined[job] for worker in workers if job in worker.declined}
        self._report_once(f"A worker cannot run job {job}: {reason}." for reason in reasons)
        if all(job in worker.declined for worker in workers):
            self._require_usable_fleet(workers)
            self._report_once(self._failed_launches())
        view = self._view
        stages = self._access.call(lambda _: resources.due_stages(view))
        if needs.unmet_by(stages, resources.offers(workers, job)):
            self._require_workers_for(stages)

    @cached_property
    def _view(self) -> JobView:
        return self._access.call(JobView.open, self._job)

    def _report_once(self, sentences: Iterable[str]) -> None:
        for sentence in sentences:
            if sentence not in self._reported:
                self._reported.add(sentence)
                self._say(sentence)

    def _failed_launches(self) -> Iterator[str]:
        """Warnings only, since Auto Scaling retries a failed launch."""
        account = self._fleets.account
        for fleet in (fleet for fleet in self._expected if fleet.kind == "ec2"):
            with suppress(Error):  # It may have been stopped.
                latest = activities.latest(account, account.name_for(fleet.id))
                for failure in activities.failures(latest[:1]):
                    yield f"Fleet {fleet.id} is waiting for instances. EC2 says: {failure}"

    def _require_workers_for(self, stages: Sequence[Stage]) -> None:
        """Raises unless a worker or a fleet, even a later one, meets those stages' needs."""
        offered = [fleet.has for fleet in self._fleets.live() if not self._why_unusable(fleet.id)]
        if (unmet := self._fleets.unmet_needs(self._job, stages, offered)) and self._is_running():
            raise UnfitWorkerError(
                f"No worker can run job {self._job}. {unmet} "
                f"The job waits for that, unless you run `cmr cancel {self._job}`."
            )

    def _require_usable_fleet(self, workers: Sequence[WorkerRow]) -> None:
        reasons = {fleet.id: self._why_unusable(fleet.id) for fleet in self._expected}
        if (
            all(reasons.values())
            and not any(self._is_booting(fleet, workers) for fleet in self._fleets.live())
            and self._is_running()
        ):
            causes = " ".join(f"Fleet {fleet}: {reason}." for fleet, reason in reasons.items())
            raise UnfitWorkerError(
                f"No worker is left for job {self._job}. {causes} "
                f"Add some with `cmr fleet add` or `cmr worker`, or run `cmr cancel {self._job}`."
            )
        # Lambda drops some calls.
        self._fleets.wake([fleet for fleet in self._expected if not reasons[fleet.id]])

    def _is_running(self) -> bool:
        return self._access.call(jobs.get, self._job).state == "running"

    def _is_booting(self, fleet: FleetRow, workers: Sequence[WorkerRow]) -> bool:
        """Whether it has workers, and none has joined. It may replace one that was stopped."""
        if any(worker.id.startswith(fleet.id) for worker in workers):
            return False
        return self._fleets.status(fleet).workers > 0 and not self._why_unusable(fleet.id)

    def _why_unusable(self, fleet_id: str) -> str | None:
        fleet = self._access.call(records.find, fleet_id)
        if fleet is None:
            return "it was stopped"
        ended = self._fleets.status(fleet).ended
        return ended or self._access.call(concurrency.declined, fleet_id).get(self._job)
