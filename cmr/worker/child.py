"""A task process. It runs the tasks of one job, so nothing that a job does reaches the next."""

import ctypes
import faulthandler
import gc
import logging
import os
import pickle
import resource
import shutil
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from cmr.errors import Error
from cmr.protocol.records import Assignment, Page, Result, StagePlan
from cmr.protocol.segments import Segment
from cmr.services import meter
from cmr.services.aws import routes
from cmr.services.cache import CachingReader
from cmr.services.interfaces import Store
from cmr.services.routing import RoutingStore
from cmr.shipping.capture import on_loading, unload_per_process
from cmr.shipping.entering import set_up_modules
from cmr.shipping.generators import global_generators
from cmr.task import failures, forks
from cmr.task.execute import execute
from cmr.task.gauge import Gauge
from cmr.task.request import Answer, Request
from cmr.task.routes import TaskRoutes
from cmr.task.sampler import Sampler
from cmr.worker import wire
from cmr.worker.shared_memory import SharedMemory

T = TypeVar("T")

_PR_SET_PDEATHSIG = 1
_OUR_PACKAGES = ("cmr.", "gridbatch_ops.")
_FOR_TASKS = (
    *("cmr.connectors.folder", "cmr.connectors.text", "cmr.execute.chunks", "cmr.execute.gates"),
    *("cmr.execute.records", "cmr.execute.scan", "cmr.execute.writing", "gridbatch_ops"),
)
# Slow to import, and known to be safe to fork once they are.
_LIBRARIES = ("boto3", "numpy", "pandas", "polars_hash", "pyarrow")


def packages_in_use() -> list[str]:
    """The engine's modules that this script has imported, and that its tasks will need too."""
    return [name for name in _FOR_TASKS if name in sys.modules]


class _ForkGuardedStore(RoutingStore):
    """Ends a user's fork of the task process, which would overwrite the attempt's files."""

    def _of(self, url: str) -> Store:
        forks.exit_if_copy()
        return super()._of(url)


class Child:
    clock = staticmethod(time.perf_counter)

    def __init__(
        self, connection: socket.socket, gauge: Gauge, folder: Path, cache_bytes: int
    ) -> None:
        self._connection, self._incoming = connection, connection.makefile("rb")
        self._folder, self._cache_bytes = folder, cache_bytes
        self._modules = folder / f"modules-{os.getpid()}"
        self._importable = False
        self._attempt = ""
        self.gauge = gauge
        self._talking = threading.RLock()  # The threads of overlapping calls may talk too.
        on_loading.append(lambda step: setattr(gauge, "loading", gauge.loading + step))

    def serve(self) -> None:
        if not (surroundings := self._receive()):
            return
        self._enter(surroundings)
        sampler, request = Sampler(self.gauge), self._next_request()
        while request:
            answer = self._answer(request, sampler)
            for stream in (sys.stdout, sys.stderr):
                stream.flush()
            forks.exit_if_copy()
            with self._talking:
                self._send(answer)
                request = self._next_request()
        unload_per_process()
        shutil.rmtree(self._modules, ignore_errors=True)

    def _next_request(self) -> Request | None:
        request: Request | None = self._receive()
        self._attempt = request.attempt if request else ""
        return request

    def _enter(self, surroundings: wire.Surroundings) -> None:
        os.chdir(surroundings.directory)
        for name in os.environ.keys() - surroundings.variables.keys():
            del os.environ[name]
        os.environ.update(surroundings.variables.items() - os.environ.items())
        time.tzset()
        for generator in global_generators().values():  # Or all forks would draw the same numbers.
            generator.seed()
        self.url = surroundings.workspace
        self.store = _ForkGuardedStore(self.url)
        self.cache = CachingReader(self.store, self._folder / "cache", self._cache_bytes)

    def _answer(self, request: Request, sampler: Sampler) -> Answer:
        if not self._importable:
            try:
                routes.current = TaskRoutes(self, request.environment)
                set_up_modules(request.environment, self.url, self.store, self.cache, self._modules)
            except Error as error:
                return failures.describe(error)
            self._importable = True
        return sampler.during(lambda: execute(request, self), profile=request.profile)

    def send(self, segments: Sequence[Segment]) -> None:
        self._send(wire.Send(segments))

    def call(self, function: Callable[..., Awaitable[T]], /, *args: Any, **kwargs: Any) -> T:
        forks.exit_if_copy()
        with self._talking:
            self._send(wire.RemoteCall(function, args, kwargs))
            reply: wire.Reply = self._receive()
        if reply.error:
            raise reply.error
        value: T = reply.value
        return value

    def _send(self, message: object) -> None:
        forks.exit_if_copy()
        with self._talking:
            self._connection.sendall(wire.pack((self._attempt, message)))

    def _receive(self) -> Any:
        header = self._incoming.read(wire.HEADER.size)
        return pickle.loads(self._incoming.read(*wire.HEADER.unpack(header))) if header else None


def preload(packages: Sequence[str]) -> None:
    """What every task process would do first. It must not run Polars, whose threads no fork has."""
    for name in ("polars", *packages):
        __import__(name)
    for model in (Assignment, Page, StagePlan, Result):
        model.model_rebuild()


def main(descriptor: str, memory: str, imports: str, folder: str, cache_bytes: str) -> None:
    """`imports` is a pipe to the fork server, which preloads what is named there."""
    preloaded = set(sys.modules)
    forks.mark_original()
    shared = SharedMemory(int(memory))
    meter.process = shared.meter
    if sys.platform == "linux":  # This works even while a user's function holds the GIL.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    with suppress(OSError):  # When memory runs out, Linux should pick us and not the supervisor.
        Path("/proc/self/oom_score_adj").write_text("1000")
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    faulthandler.enable(all_threads=False)
    sys.stdout.reconfigure(  # type: ignore[union-attr]
        line_buffering=True, write_through=False, errors="backslashreplace"
    )
    logging.basicConfig(level=logging.INFO, format="%(levelname)s %(name)s: %(message)s")
    for chatty in ("botocore", "httpx", "pyiceberg"):  # They log each request.
        logging.getLogger(chatty).setLevel(logging.WARNING)
    # Batches hold many objects and few cycles. Collect rarely, but not never.
    gc.set_threshold(200_000, 10, 10)
    gc.enable()
    for inherited in (descriptor, memory, imports):
        os.set_inheritable(int(inherited), False)
    try:
        connection = socket.socket(fileno=int(descriptor))
        Child(connection, shared.gauge, Path(folder), int(cache_bytes)).serve()
        fresh = (name for name in list(sys.modules) if name not in preloaded)
        wanted = (name for name in fresh if name.startswith(_OUR_PACKAGES) or name in _LIBRARIES)
        os.write(int(imports), "".join(f"{name}\n" for name in wanted).encode())
        connection.shutdown(socket.SHUT_WR)
    except BaseException as error:
        forks.exit_if_copy(error)
        traceback.print_exc()
        os._exit(1)  # At once, or the supervisor would take its own SIGKILL for Linux's.
    os._exit(0)
