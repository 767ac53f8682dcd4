"""A host's task processes. Each serves one job, and ends with it."""

import asyncio
import os
import shutil
import sys
import tempfile
import threading
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from math import ceil
from pathlib import Path
from typing import NamedTuple

from cmr import __version__
from cmr.errors import AccessError, MissingError, UnfitWorkerError
from cmr.host import host_cores, raise_open_files_limit
from cmr.protocol.records import Environment, Failure, Recipe, Resources, Result
from cmr.services.workspace import Workspace
from cmr.shipping.capture import python_version
from cmr.shipping.variables import fetch_variables, redacted
from cmr.task.request import Answer, Declined, Request
from cmr.worker.allocators import allocator_settings
from cmr.worker.fork_server import ForkServer
from cmr.worker.process import TaskProcess
from cmr.worker.resources import VISIBLE_DEVICES
from cmr.worker.runner import Listener
from cmr.worker.wire import Surroundings

_FOLDER_PREFIX = "cmr-worker-"
_CACHE_BYTES = 20 << 30
_ENVIRONMENTS_KEPT = 1024
_MOST_WAITING_PROCESSES = 64

# Each library would otherwise start a thread for every core, in every slot. Tokenizers use Rayon.
_THREAD_LIMITS = (
    *("POLARS_MAX_THREADS", "RAYON_NUM_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"),
    *("MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS", "NUMEXPR_NUM_THREADS", "NUMBA_NUM_THREADS"),
)


class Runtime(NamedTuple):
    """How a job's task processes are started on this host."""

    python: str
    variables: dict[str, str]


class Prebuilt(NamedTuple):
    """The one environment of a host that cannot build others, as on Lambda."""

    recipe: str
    """The digest of the recipe that it was built from."""
    python: str
    packages: Path


class Slots:
    def __init__(self, count: int, *, prebuilt: Prebuilt | None = None) -> None:
        self.count = count
        self._prebuilt = prebuilt
        self._plain = Runtime(prebuilt.python if prebuilt else sys.executable, {})
        self._runtimes: dict[Environment, asyncio.Future[Runtime | Declined]] = {}
        self._closed = threading.Event()
        raise_open_files_limit()
        # Lambda runs one worker at a time, and may give it the pid of one that timed out.
        _remove_folders_of_dead_workers(os.getpid() if prebuilt else None)
        self._folder = Path(tempfile.mkdtemp(prefix=f"{_FOLDER_PREFIX}{os.getpid()}-"))
        self._cache_bytes = min(_CACHE_BYTES, shutil.disk_usage(self._folder).free // 4)
        self._servers: dict[object, ForkServer] = {}
        self._idle: list[TaskProcess] = []
        self._busy: dict[TaskProcess, bool] = {}  # Whether its job still wants it.
        self._surroundings: dict[str, Surroundings] = {}

    @property
    def jobs(self) -> Collection[str]:
        return {process.job for process in self._idle if process.job}

    def expect(self, job: str, surroundings: Surroundings) -> None:
        """Fix the job's directory and variables now, since the script may change its own."""
        self._surroundings[job] = surroundings

    def warm_up(self, count: int, budget_bytes: int) -> None:
        """Start processes now, so that they load while the job is being submitted."""
        server = self._server(self._plain, budget_bytes, self._threads(None))
        for _ in range(min(count, self.count) - len(self._suitable(server, None))):
            self._idle.append(TaskProcess(server))

    async def prepare(self, workspace: Workspace, environment: Environment) -> Declined | None:
        if environment.engine != __version__:  # We could not talk to its task processes.
            return Declined(f"it needs cmr {environment.engine}, and this is {__version__}")
        if environment.recipe is None and environment.python != python_version():
            return Declined(f"it needs Python {environment.python}, and this is {python_version()}")
        if environment.profiles:
            from cmr.services.aws.profiles import missing_profiles  # It imports botocore.

            if missing := await asyncio.to_thread(missing_profiles, environment.profiles):
                return Declined(f"it needs the AWS profile {missing[0]}, which this host lacks")
        runtime = await self._runtime(workspace, environment)
        return runtime if isinstance(runtime, Declined) else None

    async def run(self, request: Request, listener: Listener) -> Answer:
        runtime = await self._runtime(listener.workspace, request.environment)
        if isinstance(runtime, Declined):
            return runtime
        if runtime.variables:
            listener = _redacting(listener, runtime.variables)
        process = self._take(runtime, request)
        self._busy[process] = True
        process.stage = request.task[:2] if request.grant.needs else process.stage
        try:
            await self._make_room(request)
            answer = await process.run(request, listener)
        except BaseException:
            process.close()
            raise
        finally:
            wanted = self._busy.pop(process)
        if wanted and process.alive:
            self._idle.append(process)
        else:
            await process.finish()
        return _without_secrets(answer, runtime.variables) if runtime.variables else answer

    async def release(self, job: str) -> None:
        self._surroundings.pop(job, None)
        self._busy |= {process: False for process in self._busy if process.job == job}
        ending = [process for process in self._idle if process.job == job]
        self._idle = [process for process in self._idle if process.job != job]
        await asyncio.gather(*(process.finish() for process in ending))

    def close(self) -> None:
        self._closed.set()
        while self._idle:
            self._idle.pop().close()
        while self._servers:
            self._servers.popitem()[1].close()
        shutil.rmtree(self._folder, ignore_errors=True)

    async def _runtime(self, workspace: Workspace, environment: Environment) -> Runtime | Declined:
        if not (environment.recipe or environment.has_variables):
            return self._plain
        if environment not in self._runtimes:
            if len(self._runtimes) >= _ENVIRONMENTS_KEPT:
                del self._runtimes[next(iter(self._runtimes))]
            setting_up = self._set_up(workspace, environment)
            self._runtimes[environment] = asyncio.ensure_future(setting_up)
        future = self._runtimes[environment]
        try:
            return await asyncio.shield(future)  # Other slots wait for it too.
        finally:
            if future.done() and (future.exception() or isinstance(future.result(), Declined)):
                self._runtimes.pop(environment, None)  # The next job may have better luck.

    async def _set_up(self, workspace: Workspace, environment: Environment) -> Runtime | Declined:
        try:
            variables = await fetch_variables(workspace, environment)
        except (AccessError, MissingError) as error:  # The worker can still serve other jobs.
            return Declined(f"its variables cannot be read. {str(error).rstrip('.')}")
        return await asyncio.to_thread(self._build, workspace, environment.recipe, variables)

    def _build(
        self, workspace: Workspace, recipe: Recipe | None, variables: dict[str, str]
    ) -> Runtime | Declined:
        from cmr.shipping.building import Installer  # An embedded run needs neither.
        from cmr.shipping.recipes import what_is_lacking

        digest, _, packages = self._prebuilt or (None, None, None)
        if not recipe or recipe.digest == digest or not (lack := what_is_lacking(recipe, packages)):
            return Runtime(self._plain.python, variables)
        if self._prebuilt:
            return Declined(f"it needs {lack}, and this fleet was built for another job")
        installer = Installer(workspace.store, workspace.url, recipe, variables, self._closed)
        try:
            return Runtime(installer.interpreter(), variables)
        except UnfitWorkerError as error:
            why = str(error).rstrip(".")
            return Declined(f"it needs {lack}, and no environment could be built: {why}")

    def _take(self, runtime: Runtime, request: Request) -> TaskProcess:
        job, (needs, devices) = request.task.job, request.grant
        server = self._server(runtime, request.budget_bytes, threads := self._threads(needs))
        own = [process for process in self._suitable(server, job) if process.devices == devices]
        if suitable := own or self._suitable(server, None):
            self._idle.remove(process := suitable[-1])
        else:
            process = TaskProcess(server)
        if process.job is None:
            there = self._surroundings.get(job) or Surroundings.here(request.workspace)
            variables = _variables(there.variables, runtime, threads)
            if devices is not None:
                variables[VISIBLE_DEVICES] = ",".join(devices)
            process.assign(request, there._replace(variables=variables))
        return process

    async def _make_room(self, request: Request) -> None:
        """End other jobs' idle processes until they fit in half of the worker's memory budget."""
        if request.grant.needs:
            await self._end_processes_holding(request)
        room_bytes = self.count * request.budget_bytes // 2
        while waiting := [p for p in self._idle if p.job not in (None, request.task.job)]:
            few = len(waiting) <= _MOST_WAITING_PROCESSES + self.count
            if few and sum(process.resident_bytes() for process in waiting) <= room_bytes:
                return
            self._idle.remove(waiting[-1])  # The latest to have had its turn has longest to wait.
            await waiting[-1].finish()

    async def _end_processes_holding(self, request: Request) -> None:
        """End other stages' idle processes that hold the GPUs or memory granted to this task."""
        needs, devices = request.grant
        holders = [
            process
            for process in self._idle
            if process.stage not in (None, request.task[:2])
            and (set(process.devices or ()) & set(devices or ()) or (needs and needs.memory_bytes))
        ]
        self._idle = [process for process in self._idle if process not in holders]
        await asyncio.gather(*(process.finish() for process in holders))

    def _threads(self, needs: Resources | None) -> int:
        return ceil(needs.cpus) if needs and needs.cpus else max(1, host_cores() // self.count)

    def _suitable(self, server: ForkServer, job: str | None) -> list[TaskProcess]:
        return [p for p in self._idle if p.server is server and p.job == job and p.alive]

    def _server(self, runtime: Runtime, budget_bytes: int, threads: int) -> ForkServer:
        """There is one for each set of choices that are fixed when Python starts."""
        allocators = allocator_settings(budget_bytes)
        key = (runtime.python, *runtime.variables.items(), *allocators.items(), threads)
        if key not in self._servers or not self._servers[key].alive:
            self._close_unused_servers()
            variables = _variables({**os.environ, **allocators}, runtime, threads)
            self._servers[key] = ForkServer(
                runtime.python, variables, self._folder, self._cache_bytes
            )
        return self._servers[key]

    def _close_unused_servers(self) -> None:
        for spare in [process for process in self._idle if process.job is None]:
            self._idle.remove(spare)
            spare.close()
        used = {process.server for process in (*self._idle, *self._busy)}
        for key in [key for key, server in self._servers.items() if server not in used]:
            self._servers.pop(key).close()


def _variables(inherited: dict[str, str], runtime: Runtime, threads: int) -> dict[str, str]:
    limits = dict.fromkeys(_THREAD_LIMITS, str(threads))
    # With one seed, a key's `hash` is the same on every worker.
    return limits | inherited | {"PYTHONHASHSEED": "0"} | runtime.variables


def _redacting(listener: Listener, variables: dict[str, str]) -> Listener:
    def on_output(output: bytes) -> None:
        text = redacted(output.decode(errors="surrogateescape"), variables)
        listener.on_output(text.encode(errors="surrogateescape"))

    return replace(listener, on_output=on_output)


def _without_secrets(answer: Answer, variables: dict[str, str]) -> Answer:
    if isinstance(answer, Failure):
        texts = {name: getattr(answer, name) for name in ("message", "traceback", "record")}
        return answer.changed(**{name: redacted(text, variables) for name, text in texts.items()})
    if isinstance(answer, Result):
        skipped = [
            one.changed(
                error=redacted(one.error, variables), record=redacted(one.record, variables)
            )
            for one in answer.skipped
        ]
        keys = [key._replace(name=redacted(key.name, variables)) for key in answer.heavy_keys]
        return answer.changed(skipped=skipped, heavy_keys=keys)
    return answer


def _remove_folders_of_dead_workers(reused_pid: int | None) -> None:
    for folder in Path(tempfile.gettempdir()).glob(f"{_FOLDER_PREFIX}*-*"):
        with suppress(ValueError, PermissionError):
            if (pid := int(folder.name.split("-")[2])) != reused_pid:
                with suppress(ProcessLookupError):
                    os.kill(pid, 0)
                    continue
            shutil.rmtree(folder, ignore_errors=True)
