"""A workspace's cloud workers: asking for them, looking at them and stopping them."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property

from cmr.errors import AccessError, Error, UsageError
from cmr.fleet import concurrency, ec2, functions, needs, placement, preflight, records
from cmr.fleet.account import Account
from cmr.fleet.demand import Demand
from cmr.fleet.grants import require_access, require_grants
from cmr.fleet.records import FleetRow, Kind, fleet_folder
from cmr.protocol import jobs, resources
from cmr.protocol.records import Environment, Graph, JobRow, Recipe, Resources, Stage
from cmr.protocol.resources import lacking
from cmr.services.interfaces import is_remote
from cmr.services.records import Model
from cmr.services.workspace import Workspace
from cmr.settings import Settings, current_settings
from cmr.shipping.building import Installer
from cmr.shipping.recipes import ship_recipe
from cmr.shipping.variables import fetch_variables
from cmr.task.request import Access
from cmr.worker.resources import ResourcePool


class FleetStatus(Model):
    id: str
    kind: Kind
    description: str
    workers: int
    size: int
    """The most workers that it may have. It has fewer while its jobs have few tasks."""
    until: float
    ended: str | None


class Fleets:
    def __init__(self, access: Access, say: Callable[[str], None]) -> None:
        if not is_remote(access.url):
            raise UsageError(
                f"Cloud workers need a workspace on AWS, and {access.url} is a folder. "
                "Make one with `cmr init s3://bucket/prefix`, and set CMR_WORKSPACE to it."
            )
        self._access, self._say = access, say

    @cached_property
    def account(self) -> Account:
        return Account(self._access.store, self._access.url)

    def slots_for(self, settings: Settings) -> int:
        """The total slots of the fleets that the settings ask for."""
        on_ec2 = settings.ec2 * placement.likely_cores(settings.instance_type)
        return on_ec2 + settings.lambdas * functions.slots_of(settings)

    def provide(self, settings: Settings, row: JobRow, graph: Graph) -> list[FleetRow]:
        """For a job that is about to start: the fleets that it asks for, or else those there are.

        A fleet that is there already is only topped up, so a script may be run again.
        """
        existing = [] if settings.wants_fleet else self.live()
        if settings.wants_fleet:
            require_access(self.account, graph)
            existing = self._require_resources(settings, row.id, graph)
            launched = self._launch(settings, graph.environment, max)
            return list({fleet.id: fleet for fleet in existing + launched}.values())
        if existing:
            require_grants(self.account, graph)
            self._warn_of_needs(row.id, graph, existing, _local_offers(settings))
        return existing

    def _require_resources(self, settings: Settings, job: str, graph: Graph) -> list[FleetRow]:
        """Gives the existing fleets that must do what those of the settings cannot."""
        if not (stages := self._access.call(needs.unfinished_stages, job, graph)):
            return []
        offered, unusable = [functions.resources_of(settings)] * bool(settings.lambdas), []
        if settings.ec2:
            where = placement.place(self.account, settings.instance_type, settings.subnet)
            offered, unusable = [*offered, where.has], where.unusable
        if not (rest := needs.unmet_by(stages, offered)):
            return []
        existing = [fleet for fleet in self.live() if needs.unmet_by(rest, [fleet.has]) != rest]
        offered += [fleet.has for fleet in existing] + _local_offers(settings)
        offered += self._access.call(resources.workers_offers, job)
        if unmet := list(lacking(rest, offered)):
            raise UsageError(
                f"No fleet was launched. {' '.join(unmet + unusable)} "
                f"{needs.advice(self.account, settings, stages)}, "
                "or first start `cmr worker` on such a machine."
            )
        return existing

    def _warn_of_needs(
        self, job: str, graph: Graph, fleets: Sequence[FleetRow], local: Sequence[Resources] = ()
    ) -> None:
        """Not a refusal: a fleet serves other jobs too, and the right worker may yet come."""
        stages = self._access.call(needs.unfinished_stages, job, graph)
        if unmet := self.unmet_needs(job, stages, [*local, *(fleet.has for fleet in fleets)]):
            self._say(f"Job {job} will have to wait. {unmet}")

    def unmet_needs(
        self, job: str, stages: Sequence[Stage], expected: list[Resources]
    ) -> str | None:
        """A message for the user, if neither `expected` nor a live worker can run some stage."""
        if not (stages := needs.unmet_by(stages, expected)):
            return None
        offered = expected + self._access.call(resources.workers_offers, job)
        if not (stages := needs.unmet_by(stages, offered)):
            return None
        advice = needs.advice(self.account, current_settings(), stages)
        return (
            f"{' '.join(lacking(stages, offered))} {advice} in `cmr fleet add`, "
            "or start `cmr worker` on such a machine."
        )

    def add(self, settings: Settings) -> list[FleetRow]:
        """More workers, set up for the latest running job, or else as this machine is."""
        running = self._access.call(_running_jobs)
        for _, graph in running:
            require_grants(self.account, graph)
        environment = running[-1][1].environment if running and not settings.requirements else None
        fleets = self._launch(settings, environment, lambda present, more: present + more)
        if running:
            self.wake(fleets)
            live = self.live()
            for row, graph in running:
                self._warn_of_needs(row.id, graph, live)
        return fleets

    def wake(self, fleets: Sequence[FleetRow]) -> None:
        """Start the scaler of each Lambda fleet, which runs nothing between jobs."""
        for fleet in fleets:
            if fleet.kind == "lambda":
                try:
                    self._access.call(concurrency.wake, self.account, fleet)
                except AccessError as error:  # Another user's fleet. The job can do without it.
                    self._say(f"Cannot wake the fleet {fleet.id}. {error}")

    def statuses(self) -> list[FleetStatus]:
        return [self.status(fleet) for fleet in self._access.call(records.all_fleets)]

    def stop(self, wanted: Sequence[str] = ()) -> list[str]:
        """Remove those fleets, or all of them. Gives their ids."""
        known = self.ids()
        if unknown := set(wanted) - known:
            raise UsageError(f"There is no fleet {min(unknown)}. `cmr fleet list` shows them.")
        stopping = sorted(wanted or known)
        stop_each(stopping, self._stop)
        return stopping

    def _stop(self, fleet: str) -> None:
        if fleet.startswith("lambda"):  # Invocations stop when the row ends. Instances do not.
            self._access.call(records.end, fleet, "it was stopped")
        self.remove_from_aws(fleet)
        self._access.call(concurrency.clear, fleet)
        self._access.call(records.forget, fleet)

    def remove_from_aws(self, fleet: str) -> None:
        remove = ec2.remove if fleet.startswith("ec2") else functions.remove
        remove(self.account, self.account.name_for(fleet))

    def ids(self) -> set[str]:
        return {row.id for row in self._access.call(records.all_fleets)} | self.ids_on_aws()

    def ids_on_aws(self) -> set[str]:
        names: set[str] = set()
        for deployed in (ec2.deployed, functions.deployed):
            with suppress(AccessError):  # A user may be allowed only one kind.
                names |= deployed(self.account)
        return {self.account.fleet_of(name) for name in names}

    def status(self, fleet: FleetRow) -> FleetStatus:
        ended = fleet.why_ended(time.time())
        if fleet.kind == "lambda":
            workers = len(self._access.call(concurrency.taken, fleet.id))
        else:
            group = ec2.describe(self.account, self.account.name_for(fleet.id))
            workers = len(ec2.instances_of(group))
            if not (ended or (group and group["DesiredCapacity"])):  # A shrunk fleet keeps one.
                logs = fleet_folder(self._access.url, fleet.id)
                ended = f"its instances have ended, with logs in {logs}/"
        facts = fleet.model_dump(include={"id", "kind", "description", "size", "until"})
        return FleetStatus(**facts, workers=workers, ended=ended)

    def live(self) -> list[FleetRow]:
        fleets = (f for f in self._access.call(records.all_fleets) if not f.why_ended(time.time()))
        return [fleet for fleet in fleets if fleet.kind == "lambda" or self._has_instances(fleet)]

    def _has_instances(self, fleet: FleetRow) -> bool:
        with suppress(AccessError):  # A user who may not launch instances can still run jobs.
            return not self.status(fleet).ended
        return False

    def _launch(
        self, settings: Settings, environment: Environment | None, size: Callable[[int, int], int]
    ) -> list[FleetRow]:
        access, say, fleets = self._access, self._say, []
        variables = access.call(fetch_variables, environment)
        installer = Installer(
            access.store, access.url, self._recipe(settings, environment), variables
        )
        if settings.ec2:  # Both kinds may refuse the job's packages, so neither is launched before.
            where = placement.place(self.account, settings.instance_type, settings.subnet)
            recipe = preflight.check_for_ec2(installer, where)
        if settings.lambdas:
            fleets.append(
                functions.deploy(
                    access,
                    self.account,
                    settings,
                    installer,
                    lambda n: size(n, settings.lambdas),
                    say,
                )
            )
        if settings.ec2:
            fleets.append(
                ec2.launch(
                    access, self.account, settings, recipe, lambda n: size(n, settings.ec2), say
                )
            )
        return fleets

    def _recipe(self, settings: Settings, environment: Environment | None) -> Recipe:
        if environment and environment.recipe:
            return environment.recipe
        return ship_recipe(self._access.store, self._access.url, (), settings.requirements)


def _local_offers(settings: Settings) -> list[Resources]:
    slots = settings.local_slots
    return [ResourcePool.of_this_host(slots, settings.gpus).has] if slots else []


def stop_each(fleets: Sequence[str], stop: Callable[[str], None]) -> None:
    """Tries every fleet before it raises, so that one failure does not leave the rest running."""
    errors: dict[str, Error] = {}
    for fleet in fleets:
        try:
            stop(fleet)
        except Error as error:
            errors[fleet] = error
    if errors:
        first = next(iter(errors.values()))
        raise type(first)(f"Could not stop {', '.join(errors)}. {first}")


async def _running_jobs(workspace: Workspace) -> list[tuple[JobRow, Graph]]:
    views = await Demand(workspace).running_jobs()
    return [(await jobs.get(workspace, view.id), view.graph) for view in views]
