"""A simulated process. All that it does to the world passes through `call`, where faults strike."""

import asyncio
from contextlib import suppress
from functools import partial
from math import ceil
from types import SimpleNamespace

from cmr.errors import Error, UnavailableError
from cmr.protocol import names
from cmr.protocol.records import Failure
from cmr.services.interfaces import Store
from cmr.services.workspace import Workspace
from cmr.task.execute import execute
from tests.simulator.loop import block_on, run_blocking

URL = "s3://simulated/workspace"
LATEST_WRITE_SECONDS = 20
PLANTED = "The simulator killed this task's process."


class Process:
    def __init__(self, world, name):
        self.world, self.name = world, name
        self.death = world.loop.create_future()
        self.reconnects = 0
        self._lag_seconds = world.random.choice([0, 0.5]) if world.weather.stormy else 0.5
        self._thaws = world.start(asyncio.sleep(0))
        self.job = None
        """The job that it has tried to create."""
        skew = world.random.uniform(-100, 100) if world.weather.strikes("clock skew") else 0
        self.workspace = Workspace(
            URL,
            ProcessQueues(self),
            ProcessLedger(self),
            ProcessStore(self),
            ProcessSecrets(self),
            now=lambda: world.now() + skew,
            random=world.random,
            processes=SimpleNamespace(mine=lambda: name, is_alive=self._is_alive),
        )

    def _is_alive(self, name):
        if not self.world.one_machine:
            return None
        return any(other.name == name and not other.death.done() for other in self.world.processes)

    def kill(self):
        """Its coroutines are not told, so none can tidy up. Their calls never return."""
        if not self.death.done():
            self.world.note(self, "dies", "")
            self.death.set_result(None)

    @property
    def frozen(self):
        return not self._thaws.done()

    def freeze(self, until):
        self._thaws = self.world.start(until, lingers=True)

    async def call(self, operation, subject, apply, *, writes=False):
        world, weather = self.world, self.world.weather
        fault = None if self.death.done() else weather.fault_of_call(operation, writes)
        if not self.death.done():
            world.trap(self, operation, subject)
        if fault == "crash":
            self.kill()
        elif fault == "freeze":
            self.freeze(asyncio.sleep(weather.seconds(0.05, 200)))
        elif fault == "ambush":  # It wakes when its successor is doing much the same.
            self.freeze(world.a_busy_moment(operation))
        elif fault == "outage":
            self.reconnects = world.loop.time() + weather.seconds(0.5, 60)
        await self._pass(operation, fault == "slow call" and weather.seconds(0.05, 60))
        world.note(self, operation, subject, fault)
        if fault == "throttled" or world.loop.time() < self.reconnects:
            raise UnavailableError("The simulator refused a call.")
        if fault == "applied late" and writes:
            world.start(self._apply_later(apply), lingers=True)
            raise UnavailableError("The simulator held a call up.")
        result = await apply()
        if fault == "reply lost":
            raise UnavailableError("The simulator lost a reply.")
        if fault == "applied twice":  # As by an SDK that retries after a lost reply.
            await self._pass(operation, weather.seconds(0.01, 2))
            return await apply()
        return result

    async def _pass(self, operation, seconds):
        await asyncio.sleep(seconds or 0.002 + 0.02 * self.world.random.random() ** 3)
        while self.frozen:
            await asyncio.shield(self._thaws)
            # A task process may wake before its supervisor does, and so before it can be stopped.
            await asyncio.sleep(0 if operation.startswith("store") else self._lag_seconds)
        if self.death.done():
            await self.world.forever()

    async def _apply_later(self, apply):
        await asyncio.sleep(self.world.weather.seconds(0.01, LATEST_WRITE_SECONDS))
        with suppress(Error):
            await apply()


class ProcessQueues:
    def __init__(self, process):
        self._call, self._queues = process.call, process.world.queues
        self._weather = process.world.weather

    def create(self, queue):
        return self._call("queue create", queue, partial(self._queues.create, queue), writes=True)

    def drop(self, queue):
        return self._call("queue drop", queue, partial(self._queues.drop, queue), writes=True)

    def names(self, prefix):
        return self._call("queue names", prefix, partial(self._queues.names, prefix))

    async def send(self, queue, bodies, group=""):
        weather = self._weather

        async def deliver(batch):
            for body in batch:
                for _ in range(self._copies(queue)):
                    late = weather.strikes("message late") and weather.seconds(0.01, 60)
                    await self._queues.send(queue, [body], group, late)

        # Batches are not atomic together. In a storm they are small, so that jobs have several.
        size = 2 if weather.stormy else 10
        for start in range(0, len(bodies), size):
            batch = bodies[start : start + size]
            await self._call("queue send", queue, partial(deliver, batch), writes=True)

    def _copies(self, queue):
        # Nothing can send an output queue's message again: that rests on the service.
        if not queue.startswith(names.output_queue("")) and self._weather.strikes("message lost"):
            return 0
        return 1 + self._weather.strikes("message repeated")

    def receive(self, queue, limit, **seconds):
        if self._weather.strikes("false empty"):
            return self._call("queue receive", queue, partial(asyncio.sleep, 0.5, []))
        take = partial(self._queues.receive, queue, limit, **seconds)
        return self._call("queue receive", queue, take)

    def hide(self, queue, message, seconds):
        hide = partial(self._queues.hide, queue, self._handle(message), seconds)
        return self._call("queue hide", queue, hide, writes=True)

    def acknowledge(self, queue, messages):
        delete = partial(self._queues.acknowledge, queue, list(map(self._handle, messages)))
        return self._call("queue acknowledge", queue, delete, writes=True)

    def _handle(self, message):
        return message._replace(receipt="") if self._weather.strikes("stale handle") else message


class ProcessLedger:
    def __init__(self, process):
        self._process, self._call, self._ledger = process, process.call, process.world.ledger

    def get(self, keys):
        return self._call("ledger get", keys, partial(self._ledger.get, keys))

    def swap(self, key, old, new):
        if key.group == names.JOBS and old is None:
            self._process.job = key.name
        swap = partial(self._ledger.swap, key, old, new)
        return self._call("ledger swap", [key], swap, writes=True)

    def add(self, key, member):
        return self._call("ledger add", [key], partial(self._ledger.add, key, member), writes=True)

    def members(self, keys):
        return self._call("ledger members", keys, partial(self._ledger.members, keys))

    def rows(self, group):
        return self._call("ledger rows", group, partial(self._ledger.rows, group))

    async def delete(self, keys):
        for batch in filter(None, (keys[1::2], keys[::2])):  # Neither atomic nor in order.
            delete = partial(self._ledger.delete, batch)
            await self._call("ledger delete", batch, delete, writes=True)


class ProcessSecrets:
    def __init__(self, process):
        self._call, self._secrets = process.call, process.world.secrets

    def put(self, key, data):
        return self._call("secret put", key, partial(self._secrets.put, key, data), writes=True)

    def get(self, key):
        return self._call("secret get", key, partial(self._secrets.get, key))

    async def delete(self, keys):
        for key in keys:
            delete = partial(self._secrets.delete, [key])
            await self._call("secret delete", key, delete, writes=True)


class ProcessStore(Store):
    def __init__(self, process):
        self._process, self._store = process, process.world.store

    def _call(self, method, subject, *args, writes=False):
        async def apply():
            return getattr(self._store, method)(*args)

        return block_on(self._process.call(f"store {method}", subject, apply, writes=writes))

    def put(self, url, data):
        self._call("put", url, url, data, writes=True)

    def get(self, span):
        return self._call("get", span.url, span)

    def stat(self, url):
        return self._call("stat", url, url)

    def walk(self, folder):
        return self._call("walk", folder, folder)

    def copy(self, source, target):
        if self._process.world.weather.strikes("copy lost"):  # As when S3 fails inside a 200.
            self._call("stat", target, target)
        else:
            self._call("copy", target, source, target, writes=True)

    def delete(self, urls):
        for batch in filter(None, (urls[1::2], urls[::2])):
            self._call("delete", sorted(batch), batch, writes=True)

    def delete_version(self, entry):
        self._call("delete_version", entry.url, entry, writes=True)


class Access:
    """What a script has as its session, and a task as its link."""

    url = URL
    is_stale = False
    fleets = SimpleNamespace(provide=lambda *_: [], live=list)

    def __init__(self, process, listener=None):
        self.workspace, self._listener = process.workspace, listener
        self.store = ProcessStore(process)
        self.cache, self.clock = self, process.world.loop.time
        self.gauge = listener and listener.gauge

    def call(self, function, /, *args, **kwargs):
        return block_on(function(self.workspace, *args, **kwargs))

    def send(self, segments):
        block_on(self._listener.on_segments(segments))

    def get_all(self, spans, metrics):
        return self.store.get_all(spans)


class Runner:
    """Runs the real task code, which lets others run at each of its calls."""

    jobs = ()

    def __init__(self, process, slowness=1, gpus=0):
        self._process, self._slowness = process, slowness
        self._free_shares = dict.fromkeys("01"[:gpus], 1)

    async def release(self, job):
        pass

    async def prepare(self, workspace, environment):
        return None

    async def run(self, request, listener):
        world, task = self._process.world, request.task
        needs = world.audit.graphs[task.job].stages[task.stage].needs if task.number >= 0 else None
        gpus, devices = needs.gpus if needs else 0, request.grant.devices or ()
        for device in devices:
            self._free_shares[device] -= min(gpus, 1)
        if len(devices) != ceil(gpus) or min(self._free_shares.values(), default=0) < 0:
            world.fail(AssertionError(f"{task} needs {gpus} GPUs, and got {devices}."))
        try:
            return await self._run(request, listener)
        finally:
            for device in devices:
                self._free_shares[device] += min(gpus, 1)

    async def _run(self, request, listener):
        world, weather = self._process.world, self._process.world.weather
        world.runs.append((request.task, self._process.name))
        slow = weather.strikes("slow task") and weather.seconds(0.5, 100)
        if seconds := slow or world.task_seconds(request.task):
            await asyncio.sleep(seconds * self._slowness)
        work = partial(execute, request, Access(self._process, listener))
        if not weather.strikes("child dies"):
            return await run_blocking(work)
        with suppress(TimeoutError):
            async with asyncio.timeout(weather.seconds(0.002, 0.05)):
                await run_blocking(work)
        return Failure(kind="crash", message=PLANTED)
