"""The CPU and memory that Linux's control groups allow a process, as in a container."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from math import log2, sqrt
from pathlib import Path, PurePosixPath
from typing import NamedTuple

_SHARES_PER_CPU = 1024
_LEAST_SHARES = 2
"""What ECS and Kubernetes give a container that asks for no CPU."""
_METADATA_SECONDS = 2
_ECS_METADATA = "ECS_CONTAINER_METADATA_URI_V4"
# Elsewhere shares only rank processes, and say nothing of how many cores they should use.
_ORCHESTRATORS_VARIABLES = ("KUBERNETES_SERVICE_HOST", "AWS_BATCH_JOB_ID", _ECS_METADATA)


class ContainerLimits(NamedTuple):
    cpus: float | None
    memory_bytes: int | None


_NONE = ContainerLimits(None, None)


@cache
def own_limits() -> ContainerLimits:
    return read_limits(Path("/"), os.environ)


def read_limits(root: Path, variables: Mapping[str, str]) -> ContainerLimits:
    """The tightest of those on the process's group and on the groups above it."""
    cpu_groups = list(_groups(root, "cpu"))
    cpus = min(filter(None, map(_quota, cpu_groups)), default=None)
    sizes = [size for group in _groups(root, "memory") for size in _memory_limits(group)]
    task = _ecs_task_limits(variables[_ECS_METADATA]) if _ECS_METADATA in variables else _NONE
    cpus = min(filter(None, (cpus, task.cpus)), default=None)
    if cpus is None and cpu_groups and any(name in variables for name in _ORCHESTRATORS_VARIABLES):
        cpus = _requested_cpus(cpu_groups[0])
    return ContainerLimits(cpus, min(filter(None, (*sizes, task.memory_bytes)), default=None))


def _ecs_task_limits(endpoint: str) -> ContainerLimits:
    """ECS puts these on the task's group, which its containers cannot see."""
    from http.client import HTTPException  # Slow to import, and needed only here.
    from urllib.request import ProxyHandler, build_opener

    with suppress(OSError, HTTPException, ValueError):
        opener = build_opener(ProxyHandler({}))
        with opener.open(f"{endpoint}/task", timeout=_METADATA_SECONDS) as reply:
            limits = json.load(reply).get("Limits", {})
        return ContainerLimits(
            limits.get("CPU") or None, int(limits.get("Memory", 0)) << 20 or None
        )
    return _NONE


def _groups(root: Path, controller: str) -> Iterator[Path]:
    """The folder of the process's group, and then those of its ancestors that it can see."""
    paths: dict[str, PurePosixPath] = {}
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        paths |= dict.fromkeys(controllers.split(","), PurePosixPath(path))
    is_v1 = controller in paths  # Version 2's line names no controller.
    if (own := paths.get(controller if is_v1 else "")) is None:
        return
    for line in _text(root / "proc/self/mountinfo").splitlines():
        mount, _, system = line.partition(" - ")
        kind, options = system.partition(" ")[0], system.rpartition(" ")[2].split(",")
        if (kind == "cgroup" and controller in options) if is_v1 else kind == "cgroup2":
            top, place = map(_unescaped, mount.split(" ")[3:5])
            # A container's mount often begins at its own group.
            inside = own.is_relative_to(top) and ".." not in own.parts
            below = own.relative_to(top) if inside else PurePosixPath()
            yield from (root / place.lstrip("/") / step for step in (below, *below.parents))


def _unescaped(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), field)


def _quota(group: Path) -> float | None:
    numbers = _numbers(group / "cpu.max") or (
        _numbers(group / "cpu.cfs_quota_us") + _numbers(group / "cpu.cfs_period_us")
    )
    return numbers[0] / numbers[1] if len(numbers) == 2 else None  # No quota is "max" or -1.


def _requested_cpus(group: Path) -> float | None:
    """What an orchestrator set aside for a container that has no quota."""
    for shares in _numbers(group / "cpu.shares"):
        return shares / _SHARES_PER_CPU if shares > _LEAST_SHARES else None
    for weight in _numbers(group / "cpu.weight"):
        return _cpus_of_weight(weight) if weight > 1 else None
    return None


def _cpus_of_weight(weight: int) -> float:
    """Undo a runtime's conversion of shares, which is linear in old ones and a curve in new ones.

    Nothing says which it was. So take the one that gives this weight for a whole number of CPUs.
    """
    for cpus in range(1, 257):
        shares = cpus * _SHARES_PER_CPU
        if weight == 1 + (shares - 2) * 9999 // 262_142:
            return cpus
        curve = 10 ** ((log2(shares) ** 2 + 125 * log2(shares)) / 612 - 7 / 34)
        if abs(weight - curve) < 1:
            return cpus
    from_line = (weight - 1) * 262_142 / 9999
    from_curve = 2 ** ((sqrt(125**2 + 4 * 612 * (log2(weight) / log2(10) + 7 / 34)) - 125) / 2)
    return float(max(from_line, from_curve)) / _SHARES_PER_CPU


def _memory_limits(group: Path) -> Iterator[int]:
    for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
        yield from _numbers(group / name)
    # In version 1 this shows the limit of a task or a pod that is above the container's mount.
    inherited = re.search(r"hierarchical_memory_limit (\d+)", _text(group / "memory.stat"))
    if inherited:
        yield int(inherited[1])


def _numbers(file: Path) -> list[int]:
    return [int(word) for word in _text(file).split() if word.isdigit() and int(word)]


def _text(file: Path) -> str:
    with suppress(OSError):
        return file.read_text(errors="surrogateescape")
    return ""
