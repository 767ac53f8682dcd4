"""Telling at once that a process on this machine has died, where a lease would take its time."""

import os
import socket
from contextlib import suppress
from functools import cache
from hashlib import sha256
from pathlib import Path


class Processes:
    def mine(self) -> str:
        return f"{_machine()}/{os.getpid()}"

    def is_alive(self, process: str) -> bool | None:
        """`None` for one on another machine."""
        machine, _, pid = process.partition("/")
        if machine != _machine():
            return None
        with suppress(OSError):  # One that its parent has not waited for still takes signals.
            return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[0] != b"Z"
        try:
            os.kill(int(pid), 0)
        except OSError as error:
            return isinstance(error, PermissionError)
        return True


@cache
def _machine() -> str:
    """Containers may share a host's name, and number their processes apart."""
    traits = [socket.gethostname()]
    with suppress(OSError):
        traits.append(Path("/proc/sys/kernel/random/boot_id").read_text())
        traits.append(os.readlink("/proc/self/ns/pid"))
    return sha256(repr(traits).encode()).hexdigest()[:12]
