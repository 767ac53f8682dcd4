"""What a worker takes to be its share of the host, on made-up trees of control groups."""

import resource

import pytest

from cmr import cgroups, host
from cmr.settings import Settings
from cmr.worker.slots import Slots
from tests.conftest import python, script
from tests.services.scripted import Reply

GIB = 1 << 30
KUBERNETES, BATCH = {"KUBERNETES_SERVICE_HOST": "unused"}, {"AWS_BATCH_JOB_ID": "unused"}


def tree(root, memberships, mounts, files):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    files |= {"proc/self/cgroup": memberships, "proc/self/mountinfo": mounts}
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


def v2(root, files, own="/"):
    mount = "30 24 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate"
    return tree(root, f"0::{own}", mount, files)


def v1(root, files):
    """As Docker shows it: each mount begins at the container's own group."""
    controllers = ("cpuset", "cpu,cpuacct", "memory")
    memberships = [f"{n}:{name}:/ecs/task/abc" for n, name in enumerate(controllers, 1)]
    mounts = [
        f"3 2 0:1 /ecs/task/abc /sys/fs/cgroup/{c} ro - cgroup cgroup rw,{c}" for c in controllers
    ]
    unlimited = {"cpu,cpuacct/cpu.cfs_quota_us": -1, "cpu,cpuacct/cpu.cfs_period_us": 100_000}
    return tree(root, "\n".join([*memberships, "0::/"]), "\n".join(mounts), unlimited | files)


def test_the_tightest_limits_of_nested_groups_hold(tmp_path):
    files = {
        "pod/cpu.max": "150000 100000",
        "pod/memory.max": 8 * GIB,
        "pod/app/cpu.max": "max 100000",
        "pod/app/cpu.weight": 1,
        "pod/app/memory.max": 4 * GIB,
        "pod/app/memory.high": "max",
        "other/cpu.max": "1000 100000",
    }
    assert cgroups.read_limits(v2(tmp_path, files, "/pod/app"), KUBERNETES) == (1.5, 4 * GIB)


def test_version_1_has_a_quota_and_an_inherited_memory_limit(tmp_path):
    files = {
        "cpu,cpuacct/cpu.cfs_quota_us": 200_000,
        "memory/memory.limit_in_bytes": 9223372036854771712,
        "memory/memory.stat": f"cache 1\nhierarchical_memory_limit {GIB}",
    }
    assert cgroups.read_limits(v1(tmp_path, files), {}) == (2, GIB)


@pytest.mark.parametrize(("shares", "cpus"), [(1024, 1), (4096, 4), (2, None)])
def test_shares_count_only_under_an_orchestrator(tmp_path, shares, cpus):
    root = v1(tmp_path, {"cpu,cpuacct/cpu.shares": shares})
    assert cgroups.read_limits(root, BATCH).cpus == cpus
    assert cgroups.read_limits(root, {}).cpus is None


@pytest.mark.parametrize(
    ("weight", "cpus"),
    [(39, 1), (79, 2), (625, 16), (100, 1), (174, 2), (303, 4), (20, 0.49), (1, None)],
)
def test_a_weight_is_read_by_either_conversion_of_shares(tmp_path, weight, cpus):
    root = v2(tmp_path, {"cpu.max": "max 100000", "cpu.weight": weight})
    assert cgroups.read_limits(root, KUBERNETES).cpus == pytest.approx(cpus, abs=0.01)
    assert cgroups.read_limits(root, {}).cpus is None


def test_ecs_tells_the_limits_of_the_task(tmp_path, server):
    root, ecs = v2(tmp_path, {"cpu.weight": 1}), {"ECS_CONTAINER_METADATA_URI_V4": server.url}
    server.answer({"Limits": {"CPU": 2, "Memory": 4096}}, {}, Reply(500))
    found = [cgroups.read_limits(root, ecs) for _ in range(3)]
    assert found == [(2, 4 * GIB), (None, None), (None, None)]
    assert server.requests[0].path == "/task"


def test_a_system_without_control_groups_has_no_limits(tmp_path):
    assert cgroups.read_limits(tmp_path, KUBERNETES) == (None, None)


@pytest.mark.parametrize(
    ("limits", "slots", "threads"), [((1.5, 4 * GIB), 2, 1), ((8, GIB), 2, 4), ((0.25, 1), 1, 1)]
)
def test_slots_and_their_threads_follow_the_limits(monkeypatch, limits, slots, threads):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(cgroups, "own_limits", lambda: cgroups.ContainerLimits(*limits))
    assert Settings().local_slots == slots
    assert Settings().budget_bytes <= limits[1] / slots
    (pool := Slots(slots)).close()
    assert pool._threads(None) == threads


def test_the_limit_on_open_files_is_raised_as_far_as_macos_allows(monkeypatch):
    def set_limit(_, wanted):
        if wanted[0] > 24_576:
            raise ValueError("current limit exceeds maximum limit")
        limits[:] = wanted

    limits = [256, resource.RLIM_INFINITY]
    monkeypatch.setattr(resource, "getrlimit", lambda _: limits)
    monkeypatch.setattr(resource, "setrlimit", set_limit)
    host.raise_open_files_limit()
    assert limits == [10_240, resource.RLIM_INFINITY]


def test_a_job_runs_under_a_low_limit_on_open_files():
    job = script("""
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (24, 2000))
        limit = lambda _: resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        print(set(cmr.from_items(range(4)).map(limit).collect()))
    """)
    assert python(job, CMR_SLOTS=4).stdout == "{2000}\n"
