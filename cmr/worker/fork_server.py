"""A process that imports the engine once, runs no task, and forks a task process on request.

So each job can have processes of its own, for milliseconds each. Both ends are here.
"""

import asyncio
import gc
import os
import select
import signal
import socket
import struct
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import NoReturn

import cmr
from cmr.worker import child

_NUMBER = struct.Struct("!i")
_WAIT_SECONDS = 5
# On macOS the system's own libraries may crash in a fork, so there it starts Python afresh.
_MUST_EXEC = sys.platform != "linux"


def _command(python: str, module: str, *arguments: object) -> list[str]:
    # The supervisor may have found cmr by a path that a fresh interpreter lacks. A job's own
    # environment has cmr, and must not see the supervisor's packages, which may not suit its own.
    ours = [str(Path(cmr.__file__).parents[1])] if python == sys.executable else []
    # Imports make many objects and no garbage, so the collector rests until they are done.
    boot = (
        f"import gc, sys; gc.disable(); sys.path += {ours!a}; "
        f"from {module} import main; main(*sys.argv[1:])"
    )
    return [python, "-P", "-c", boot, *map(str, arguments)]


class ForkServer:
    def __init__(self, python: str, variables: Mapping[str, str], *arguments: object) -> None:
        """The arguments are the last of `child.main`."""
        self._control, theirs = socket.socketpair()
        packages = " ".join(child.packages_in_use())
        with theirs:
            self._process = subprocess.Popen(
                _command(python, __name__, theirs.fileno(), os.getpid(), packages, *arguments),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=[theirs.fileno()],
                env=variables,
                start_new_session=True,  # Ctrl-C is the supervisor's to handle.
            )
        assert self._process.stdout
        self._output = self._process.stdout
        os.set_blocking(self._output.fileno(), False)

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def fork(self, output: int, connection: int, memory: int) -> "Fork":
        ours, theirs = socket.socketpair()
        with theirs, suppress(ConnectionError):  # If the server is dead, so is the fork.
            socket.send_fds(self._control, [b"f"], [theirs.fileno(), output, connection, memory])
        return Fork(self, ours)

    def death(self) -> tuple[int, bytes]:
        """Its exit code and what it printed, for a server that has hung up."""
        return self._process.wait(), b"" if self._output.closed else self._output.read() or b""

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._control.close()
        self._output.close()


class Fork:
    """A forked process. Its socket brings two numbers: its id, and later its exit code."""

    def __init__(self, server: ForkServer, status: socket.socket) -> None:
        self._server, self._status = server, status
        self.pid = 0
        self.code: int | None = None
        self.server_output = b""

    async def started(self) -> None:
        loop, readable = asyncio.get_running_loop(), asyncio.Event()
        if self.poll() is None and not self.pid:
            loop.add_reader(self._status, readable.set)
            try:
                await readable.wait()
            finally:
                loop.remove_reader(self._status)
            self.poll()

    def poll(self, wait_seconds: float = 0) -> int | None:
        self._status.settimeout(wait_seconds)
        with suppress(BlockingIOError, TimeoutError):
            while self.code is None:
                data = self._status.recv(_NUMBER.size)
                if not data:
                    self.code, self.server_output = self._server.death()
                    _kill_group(self.pid)
                elif self.pid:
                    (self.code,) = _NUMBER.unpack(data)
                else:
                    (self.pid,) = _NUMBER.unpack(data)
        return self.code

    def abort(self) -> None:
        """Send SIGABRT, on which the process prints the user's stack as it dies."""
        if self.poll() is None and self.pid:
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGABRT)

    def kill(self, *, wait: bool = True) -> None:
        """Kill the process, and any that the user's function started."""
        if self.poll() is None and self.pid:
            _kill_group(self.pid)
            self.poll(_WAIT_SECONDS * wait)

    def close(self) -> None:
        self.code = -signal.SIGKILL if self.code is None else self.code
        self._status.close()


def _kill_group(pid: int) -> None:
    if pid:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(pid, signal.SIGKILL)


def main(descriptor: str, supervisor: str, packages: str, *arguments: str) -> None:
    control = socket.socket(fileno=int(descriptor))
    exits, on_exit = os.pipe()
    imports, on_import = os.pipe()
    os.set_blocking(on_exit, False)
    signal.set_wakeup_fd(on_exit)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    child.preload(packages.split())
    statuses: dict[int, int] = {}
    events = select.poll()
    for source in (control.fileno(), exits, imports):
        events.register(source, select.POLLIN)
    # A fork of the supervisor may hold the socket open after its death.
    while os.getppid() == int(supervisor):
        ready = dict(events.poll(1000))
        if exits in ready:
            os.read(exits, 4096)
            _reap(statuses)
        elif imports in ready:
            for name in os.read(imports, 1 << 16).decode().split():
                with suppress(Exception):  # Then each process imports it for itself.
                    import_module(name)
        elif ready:
            _, descriptors, _, _ = socket.recv_fds(control, 1, 4)
            if not descriptors:
                break
            status, output, *others = descriptors
            gc.freeze()
            if not (pid := os.fork()):
                signal.set_wakeup_fd(-1)
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                for unused in (control.detach(), exits, on_exit, imports, *statuses.values()):
                    os.close(unused)
                _become_task_process(status, output, [*others, on_import], arguments)
            statuses[pid] = status
            for passed in (output, *others):
                os.close(passed)
    for pid in statuses:
        _kill_group(pid)
    os._exit(0)


def _reap(statuses: dict[int, int]) -> None:
    while statuses and (ended := os.waitpid(-1, os.WNOHANG))[0]:
        _kill_group(ended[0])
        if status := statuses.pop(ended[0], None):
            with suppress(ConnectionError):  # Nobody is waiting for it.
                os.write(status, _NUMBER.pack(os.waitstatus_to_exitcode(ended[1])))
            os.close(status)


def _become_task_process(
    status: int, output: int, descriptors: Sequence[int], arguments: Sequence[str]
) -> NoReturn:
    try:
        os.setsid()
        os.write(status, _NUMBER.pack(os.getpid()))  # Only now is there a group to kill.
        os.dup2(output, 1)
        os.dup2(output, 2)
        os.close(status)
        os.close(output)
        if _MUST_EXEC:
            for descriptor in descriptors:
                os.set_inheritable(descriptor, True)
            command = _command(sys.executable, child.__name__, *descriptors, *arguments)
            os.execv(sys.executable, command)
        child.main(*map(str, descriptors), *arguments)
    finally:
        os._exit(1)
