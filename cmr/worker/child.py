"""A task process. It runs one task after another, and dies with its supervisor."""

import ctypes
import faulthandler
import gc
import logging
import os
import pickle
import resource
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
from cmr.protocol import names
from cmr.protocol.segments import Parcel
from cmr.services import meter
from cmr.services.cache import CachingReader
from cmr.services.interfaces import Span
from cmr.services.routing import RoutingStore
from cmr.shipping.modules import make_importable
from cmr.task import failures
from cmr.task.execute import execute
from cmr.task.request import Answer, Request
from cmr.worker import wire

T = TypeVar("T")
_PR_SET_PDEATHSIG = 1


class Child:
    def __init__(self, connection: socket.socket, folder: Path, cache_bytes: int) -> None:
        self._connection, self._incoming = connection, connection.makefile("rb")
        self._folder, self._cache_bytes = folder, cache_bytes
        self._modules: str | None = None
        self.url = ""
        self._open_stores()

    def serve(self) -> None:
        while start := self._receive():
            if start.surroundings:
                os.chdir(start.surroundings.directory)
                os.environ.clear()
                os.environ.update(start.surroundings.variables)
            if start.surroundings or start.request.workspace != self.url:
                self.url = start.request.workspace
                self._open_stores()
            answer = self._answer(start.request)
            for stream in (sys.stdout, sys.stderr):
                stream.flush()
            self._connection.sendall(wire.pack(answer))

    def _answer(self, request: Request) -> Answer:
        environment = request.environment
        if environment.modules and not self._modules:
            try:
                archive = self.store.get(Span(names.modules_url(self.url, environment.modules)))
            except Error as error:
                return failures.describe(error)
            make_importable(environment, archive, self._folder / f"modules-{os.getpid()}")
            self._modules = environment.modules
        return execute(request, self)

    def send(self, parcels: Sequence[Parcel]) -> None:
        self._connection.sendall(wire.pack(wire.Send(parcels)))

    def call(self, function: Callable[..., Awaitable[T]], /, *args: Any, **kwargs: Any) -> T:
        self._connection.sendall(wire.pack(wire.Call(function, args, kwargs)))
        reply: wire.Reply = self._receive()
        if reply.error:
            raise reply.error
        value: T = reply.value
        return value

    def _receive(self) -> Any:
        header = self._incoming.read(wire.HEADER.size)
        return pickle.loads(self._incoming.read(*wire.HEADER.unpack(header))) if header else None

    def _open_stores(self) -> None:
        self.store = RoutingStore(self.url)
        self.cache = CachingReader(self.store, self._folder / "cache", self._cache_bytes)


def _die_with(supervisor: int) -> None:
    if sys.platform == "linux":  # This works even while a user's function holds the GIL.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)

    def watch() -> None:
        while os.getppid() == supervisor:
            time.sleep(1)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()


def main() -> None:
    descriptor, shared_meter, supervisor, folder, cache_bytes = sys.argv[1:]
    meter.process = meter.SharedMeter(int(shared_meter))
    _die_with(int(supervisor))
    with suppress(OSError):  # When memory runs out, Linux should pick us and not the supervisor.
        Path("/proc/self/oom_score_adj").write_text("1000")
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    faulthandler.enable(all_threads=False)
    sys.stdout.reconfigure(line_buffering=True, errors="backslashreplace")  # type: ignore[union-attr]
    logging.basicConfig(level=logging.INFO, format="%(levelname)s %(name)s: %(message)s")
    logging.getLogger("botocore").setLevel(logging.WARNING)
    __import__("polars")  # While the supervisor is still planning.
    gc.freeze()
    # Batches hold many objects and few cycles. Collect rarely, but not never.
    gc.set_threshold(200_000, 10, 10)
    gc.enable()
    connection = socket.socket(fileno=int(descriptor))
    connection.set_inheritable(False)
    try:
        Child(connection, Path(folder), int(cache_bytes)).serve()
    except BaseException:  # Exit at once, or the supervisor would take its own SIGKILL for Linux's.
        traceback.print_exc()
        os._exit(1)
    os._exit(0)
