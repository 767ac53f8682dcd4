"""The supervisor's handle on one task process."""

import asyncio
import os
import pickle
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import cmr
from cmr.errors import Error
from cmr.protocol.records import Failure
from cmr.services.meter import SharedMeter
from cmr.task import failures
from cmr.task.request import Answer, Request
from cmr.worker import wire
from cmr.worker.runner import Listener

# The supervisor may have found cmr by a path that a fresh interpreter lacks, as on Lambda.
# Imports make many objects and no garbage, so the collector rests until `main` has done its own.
_BOOT = (
    "import gc, sys; gc.disable(); sys.path.append(sys.argv.pop()); "
    "from cmr.worker.child import main; main()"
)
_CHECK_SECONDS = 0.1
_TAIL_BYTES = 4000
_INTERPRETER_BYTES = 512 << 20


class TaskProcess:
    def __init__(
        self,
        python: str,
        variables: dict[str, str],
        allocators: Mapping[str, str],
        folder: Path,
        cache_bytes: int,
        threads: int,
    ) -> None:
        self.python, self.variables, self.allocators = python, variables, allocators
        self.modules: str | None = None
        self._threads = {"POLARS_MAX_THREADS": str(threads)}
        self._socket, theirs = socket.socketpair()
        self._output, their_output = os.pipe()
        self._meter = SharedMeter()
        arguments = (
            theirs.fileno(),
            self._meter.file.fileno(),
            os.getpid(),
            folder,
            cache_bytes,
            Path(cmr.__file__).parents[1],
        )
        self._process = subprocess.Popen(
            [python, "-P", "-c", _BOOT, *map(str, arguments)],
            stdin=subprocess.DEVNULL,
            stdout=their_output,
            stderr=their_output,
            pass_fds=[theirs.fileno(), self._meter.file.fileno()],
            env={**self._threads, **os.environ, **allocators, **variables},
            start_new_session=True,  # Ctrl-C is the supervisor's to handle.
        )
        self._group = self._process.pid
        theirs.close()
        self._meter.file.close()
        os.close(their_output)
        self._socket.setblocking(False)
        os.set_blocking(self._output, False)
        self._surroundings: wire.Surroundings | None = None
        self._tail = b""

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    async def run(self, request: Request, listener: Listener) -> Answer:
        loop = asyncio.get_running_loop()
        self.modules = self.modules or request.environment.modules
        self._tail = b""
        loop.add_reader(self._output, self._read_output, listener.on_output)
        policing = asyncio.create_task(self._police(request))
        try:
            return await self._converse(request, listener)
        except (ConnectionError, EOFError):
            self._kill()
            self._read_output(listener.on_output)
            failure = policing.result() if policing.done() else None
            return (failure or self._cause_of_death()).changed(
                traceback=self._last_words(), place=request.label
            )
        finally:
            if not policing.cancel():  # It was told to die as it answered.
                self._kill()
            self._read_output(listener.on_output)
            loop.remove_reader(self._output)
            self._meter.pass_on()

    def close(self) -> None:
        self._kill()
        self._socket.close()
        os.close(self._output)

    async def _converse(self, request: Request, listener: Listener) -> Answer:
        now = wire.Surroundings(os.getcwd(), self._threads | dict(os.environ) | self.variables)
        await self._send(wire.Start(request, None if now == self._surroundings else now))
        self._surroundings = now
        while True:
            (size,) = wire.HEADER.unpack(await self._receive(wire.HEADER.size))
            message: wire.Send | wire.Call | Answer = pickle.loads(await self._receive(size))
            if isinstance(message, wire.Send):
                await listener.on_parcels(message.parcels)
            elif isinstance(message, wire.Call):
                try:
                    value = await message.function(
                        listener.workspace, *message.args, **message.kwargs
                    )
                except Error as error:
                    await self._send(wire.Reply(error=error))
                else:
                    await self._send(wire.Reply(value))
            else:
                return message

    async def _send(self, message: Any) -> None:
        await asyncio.get_running_loop().sock_sendall(self._socket, wire.pack(message))

    async def _receive(self, size: int) -> bytearray:
        data = bytearray()
        while len(data) < size:
            more = await asyncio.get_running_loop().sock_recv(
                self._socket, min(size - len(data), 1 << 20)
            )
            if not more:
                raise EOFError
            data += more
        return data

    def _read_output(self, keep: Callable[[bytes], None]) -> None:
        with suppress(BlockingIOError):
            if output := os.read(self._output, 1 << 20):  # More than a pipe holds.
                self._tail = (self._tail + output)[-_TAIL_BYTES:]
                keep(output)

    async def _police(self, request: Request) -> Failure | None:
        """Ends the process if it passes a limit, and says which."""
        started = time.monotonic()
        seconds, budget = request.limit_seconds, request.limit_bytes
        failure = None
        while not failure and self.alive:
            await asyncio.sleep(_CHECK_SECONDS)
            self._meter.pass_on()
            if seconds and time.monotonic() - started > seconds:
                message = f"The task passed its time limit of {seconds:g} s (task_seconds)."
                failure = Failure(kind="timeout", message=message)
            elif budget and self._resident_bytes() > 2 * budget + _INTERPRETER_BYTES:
                message = (
                    f"The task ran out of memory: far more than its {budget:,} (memory_bytes)."
                )
                failure = Failure(kind="memory", message=message)
        # On this signal it prints the user's stack as it dies.
        self._process.send_signal(signal.SIGABRT)
        # Not its socket's end alone: a process that it forked may hold that open.
        asyncio.get_running_loop().call_later(1, self._kill)
        return failure

    def _resident_bytes(self) -> int:
        with suppress(OSError):
            pages = Path(f"/proc/{self._process.pid}/statm").read_text().split()[1]
            return int(pages) * os.sysconf("SC_PAGE_SIZE")
        return 0

    def _kill(self) -> None:
        """With whatever the user's function started."""
        if self._group:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._group, signal.SIGKILL)
            self._group = 0
        self._process.wait()

    def _cause_of_death(self) -> Failure:
        code = self._process.returncode
        if code == -signal.SIGKILL:
            message = (
                "The task's process was killed (SIGKILL), most likely for running out of memory."
            )
            return Failure(kind="memory", message=message)
        how = (
            f"{signal.Signals(-code).name} ({signal.strsignal(-code)})"
            if code < 0
            else f"exit code {code}"
        )
        return Failure(kind="crash", message=f"The task's process died with {how}.")

    def _last_words(self) -> str:
        lines = self._tail.decode(errors="replace").splitlines()
        return "\n".join(line for line in lines if not failures.is_our_noise(line))
