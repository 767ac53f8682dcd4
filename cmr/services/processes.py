"""Telling at once that a process on this machine has died, where a lease would take its time."""

import os
import socket
from contextlib import suppress
from functools import cache
from hashlib import sha256
from pathlib import Path


class Processes:
    def mine(self) -> str:
        return f"{_machine()}/{os.getpid()}/{_start_time(os.getpid())}"

    def is_alive(self, process: str) -> bool | None:
        """`None` for one on another machine."""
        machine, _, rest = process.partition("/")
        pid, _, started = rest.partition("/")
        return _start_time(int(pid)) == started if machine == _machine() else None


def _start_time(pid: int) -> str | None:
    """What tells a process from a later one with its id. `None` if it is dead."""
    with suppress(OSError):
        state, *fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        return None if state == b"Z" else fields[18].decode()
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return None
    except PermissionError:
        pass
    return ""


@cache
def _machine() -> str:
    """Containers may share a host's name, and number their processes apart."""
    traits = [socket.gethostname()]
    with suppress(OSError):
        traits.append(Path("/proc/sys/kernel/random/boot_id").read_text())
        traits.append(os.readlink("/proc/self/ns/pid"))
    return sha256(repr(traits).encode()).hexdigest()[:12]
