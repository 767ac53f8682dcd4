"""The supervisor's handle on one task process."""

import asyncio
import os
import pickle
import signal
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from cmr.errors import Error
from cmr.protocol.records import Failure
from cmr.task import failures
from cmr.task.request import Answer, Request
from cmr.worker import wire
from cmr.worker.fork_server import ForkServer
from cmr.worker.runner import Listener
from cmr.worker.shared_memory import SharedMemory

_CHECK_SECONDS = 0.1
_FINISH_SECONDS = 2
_TAIL_BYTES = 4000
_INTERPRETER_BYTES = 512 << 20


class TaskProcess:
    def __init__(self, server: ForkServer) -> None:
        self.server = server
        self.job: str | None = None
        """The one job that it serves, from its first task on."""
        self.devices: tuple[str, ...] | None = None
        """The GPUs that it sees. CUDA reads those once."""
        self.stage: tuple[str, int] | None = None
        """The last stage with resource needs that it ran."""
        self._socket, theirs = socket.socketpair()
        self._output, their_output = os.pipe()
        self._shared = SharedMemory()
        with theirs, self._shared.file:
            self._fork = server.fork(their_output, theirs.fileno(), self._shared.file.fileno())
        os.close(their_output)
        self._socket.setblocking(False)
        os.set_blocking(self._output, False)
        self._unsent = self._tail = b""
        self._hanging_up: asyncio.TimerHandle | None = None

    @property
    def alive(self) -> bool:
        return self._fork.poll() is None

    def assign(self, request: Request, surroundings: wire.Surroundings) -> None:
        self.job, self.devices = request.task.job, request.grant.devices
        self._unsent = wire.pack(surroundings)

    async def run(self, request: Request, listener: Listener) -> Answer:
        await self._fork.started()
        loop = asyncio.get_running_loop()
        self._tail = b""
        loop.add_reader(self._output, self._read_output, listener.on_output)
        enforcing = asyncio.create_task(self._enforce_limits(request))
        try:
            with listener.gauge.moved_to(self._shared.gauge):
                return await self._exchange_messages(request, listener)
        except (ConnectionError, EOFError):
            self._fork.kill()
            self._read_output(listener.on_output)
            failure = enforcing.result() if enforcing.done() else None
            return (failure or self._cause_of_death()).changed(
                traceback=self._output_tail(), place=request.label
            )
        finally:
            if not enforcing.cancel():  # It was told to die as it answered.
                self._fork.kill()
            self._read_output(listener.on_output)
            loop.remove_reader(self._output)
            self._shared.pass_on_usage()

    async def finish(self) -> None:
        """Give it a moment to close what `per_process` opened, and then end it."""
        try:
            with suppress(OSError, EOFError):
                self._socket.shutdown(socket.SHUT_WR)
                async with asyncio.timeout(_FINISH_SECONDS):
                    await self._receive(1)
        finally:
            self.close(wait=False)

    def close(self, *, wait: bool = True) -> None:
        if self._hanging_up:
            self._hanging_up.cancel()
        self._fork.kill(wait=wait)
        self._fork.close()
        self._socket.close()
        os.close(self._output)

    async def _exchange_messages(self, request: Request, listener: Listener) -> Answer:
        await self._send(request)
        while True:
            (size,) = wire.HEADER.unpack(await self._receive(wire.HEADER.size))
            attempt, said = pickle.loads(await self._receive(size))
            message: wire.Send | wire.RemoteCall | Answer = said
            if attempt != request.attempt:
                self._fork.kill()
                return Failure(kind="crash", message="The task's process answered another task.")
            if isinstance(message, wire.Send):
                await listener.on_segments(message.segments)
            elif isinstance(message, wire.RemoteCall):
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
        data, self._unsent = self._unsent + wire.pack(message), b""
        await asyncio.get_running_loop().sock_sendall(self._socket, data)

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

    async def _enforce_limits(self, request: Request) -> Failure | None:
        """Ends the process if it passes a limit, and says which."""
        started = time.monotonic()
        seconds, budget = request.limit_seconds, request.limit_bytes
        failure = None
        while not failure and self.alive:
            await asyncio.sleep(_CHECK_SECONDS)
            self._shared.pass_on_usage()
            spent = time.monotonic() - started - self._shared.gauge.throttled_seconds
            if seconds and spent > seconds:
                message = f"The task passed its time limit of {seconds:g} s (task_seconds)."
                failure = Failure(kind="timeout", message=message)
            elif budget and self.resident_bytes() > 2 * budget + _INTERPRETER_BYTES:
                message = (
                    f"The task ran out of memory: far more than its {budget:,} (memory_bytes)."
                )
                failure = Failure(kind="memory", message=message)
        self._fork.abort()
        self._hanging_up = asyncio.get_running_loop().call_later(1, self._hang_up)
        return failure

    def _hang_up(self) -> None:
        """Kill and disconnect: the process may ignore SIGABRT, or its fork may hold the socket."""
        self._fork.kill()
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def resident_bytes(self) -> int:
        with suppress(OSError):
            pages = Path(f"/proc/{self._fork.pid}/statm").read_text().split()[1]
            return int(pages) * os.sysconf("SC_PAGE_SIZE")
        return 0

    def _cause_of_death(self) -> Failure:
        code = -signal.SIGKILL if self._fork.code is None else self._fork.code
        if code == -signal.SIGKILL:
            message = (
                "The task's process was killed (SIGKILL), most likely for running out of memory."
            )
            return Failure(kind="memory", message=message)
        how = f"exit code {code}"
        if code < 0:  # A real-time signal has no name.
            names = {known.value: known.name for known in signal.Signals}
            how = f"{names.get(-code, f'signal {-code}')} ({signal.strsignal(-code)})"
        return Failure(kind="crash", message=f"The task's process died with {how}.")

    def _output_tail(self) -> str:
        lines = (self._tail + self._fork.server_output).decode(errors="replace").splitlines()
        return "\n".join(line for line in lines if not failures.is_our_noise(line))
