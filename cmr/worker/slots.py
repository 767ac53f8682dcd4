"""A host's task processes, reused from one task to the next."""

import os
import shutil
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from cmr import __version__
from cmr.protocol.records import Environment
from cmr.services.workspace import Workspace
from cmr.settings import host_cores
from cmr.shipping.capture import python_version
from cmr.task.request import Answer, Declined, Request
from cmr.worker.process import TaskProcess
from cmr.worker.runner import Listener

_FOLDER_PREFIX = "cmr-worker-"
_CACHE_BYTES = 20 << 30


class Slots:
    def __init__(self, count: int) -> None:
        self.count = count
        _remove_folders_of_dead_workers()
        self._folder = Path(tempfile.mkdtemp(prefix=f"{_FOLDER_PREFIX}{os.getpid()}-"))
        self._cache_bytes = min(_CACHE_BYTES, shutil.disk_usage(self._folder).free // 4)
        self._idle: list[TaskProcess] = []

    def resize(self, count: int) -> None:
        """Processes are replaced, since each one's share of the cores was fixed at its start."""
        while self._idle and count != self.count:
            self._idle.pop().close()
        self.count = count

    def warm_up(self, count: int) -> None:
        """Start processes now, so that they load while the job is being submitted."""
        while len(self._idle) < min(count, self.count):
            self._idle.insert(0, self._start(sys.executable))

    async def prepare(self, workspace: Workspace, environment: Environment) -> Declined | None:
        if environment.python != python_version():
            return Declined(f"it needs Python {environment.python}, and this is {python_version()}")
        if environment.engine != __version__:
            return Declined(f"it needs cmr {environment.engine}, and this is {__version__}")
        return None

    async def run(self, request: Request, listener: Listener) -> Answer:
        process = self._take(sys.executable, request.environment.modules)
        try:
            answer = await process.run(request, listener)
        except BaseException:
            process.close()
            raise
        self._idle.append(process)
        return answer

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _take(self, python: str, modules: str | None) -> TaskProcess:
        for process in reversed(self._idle):
            # Python cannot unload a module, so a process serves one version of the user's.
            if process.alive and process.python == python and process.modules in (None, modules):
                self._idle.remove(process)
                return process
        if self._idle:
            self._idle.pop(0).close()
        return self._start(python)

    def _start(self, python: str) -> TaskProcess:
        threads = max(1, host_cores() // self.count)
        return TaskProcess(python, self._folder, self._cache_bytes, threads)


def _remove_folders_of_dead_workers() -> None:
    for folder in Path(tempfile.gettempdir()).glob(f"{_FOLDER_PREFIX}*-*"):
        with suppress(ValueError, PermissionError):
            try:
                os.kill(int(folder.name.split("-")[2]), 0)
            except ProcessLookupError:
                shutil.rmtree(folder, ignore_errors=True)
