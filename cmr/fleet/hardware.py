"""What EC2's instance types give a worker, going by `DescribeInstanceTypes`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from cmr.fleet.account import Account, filters
from cmr.protocol.records import Resources
from cmr.protocol.resources import room_for

Details = dict[str, Any]

_USABLE_MEMORY_SHARE = 15 / 16
_TOO_OLD = ("K520", "K80", "M60", "V100")  # NVIDIA's open driver begins with the T4.
_ACCELERATORS = {
    "NeuronInfo": "AWS Neuron devices",
    "InferenceAcceleratorInfo": "inference accelerators",
    "FpgaInfo": "FPGAs",
    "MediaAcceleratorInfo": "media accelerators",
}
# Of two that are alike in size, the earlier is suggested.
_GPU_FAMILIES = ("g6", "g5", "g4dn", "p4d")
_OTHER_FAMILIES = ("m7i", "m6i", "r7i", "r6i")
_SYSTEM_GIB = 20
_LEAST_DISK_GIB, _MOST_DISK_GIB = 50, 1500
_SPILL_PER_MEMORY = 5
_LEAST_MIB_PER_SECOND, _MOST_MIB_PER_SECOND = 125, 1000


class Disk(NamedTuple):
    """A root volume."""

    size_gib: int
    mib_per_second: int


def resources_of(details: Details) -> Resources:
    return Resources(
        cpus=details["VCpuInfo"]["DefaultVCpus"],
        gpus=sum(gpu["Count"] for gpu in _gpus(details) if _has_driver(gpu)),
        memory_bytes=int((details["MemoryInfo"]["SizeInMiB"] << 20) * _USABLE_MEMORY_SHARE),
    )


def least_of(types: Sequence[Details]) -> Resources:
    """The minimum of each resource, since EC2 may choose any of the types."""
    each = [resources_of(details) for details in types]
    return Resources(**{name: min(getattr(has, name) for has in each) for name, _ in each[0]})


def disk_for(types: Sequence[Details], *, instance_store: bool) -> Disk:
    """Room for the largest type to spill, at the speed that the slowest can keep up.

    With `instance_store`, a type that has NVMe disks of its own spills to those.
    """
    spilling = [details for details in types if not (instance_store and _has_nvme(details))]
    if not spilling:
        return Disk(_LEAST_DISK_GIB, _LEAST_MIB_PER_SECOND)
    memory_gib = max(details["MemoryInfo"]["SizeInMiB"] for details in spilling) >> 10
    size_gib = _SYSTEM_GIB + _SPILL_PER_MEMORY * memory_gib
    limits = [details.get("EbsInfo", {}).get("EbsOptimizedInfo", {}) for details in spilling]
    speed = int(min(limit.get("BaselineThroughputInMBps", 0) for limit in limits) * 1e6) >> 20
    return Disk(
        min(max(size_gib, _LEAST_DISK_GIB), _MOST_DISK_GIB),
        min(max(speed, _LEAST_MIB_PER_SECOND), _MOST_MIB_PER_SECOND),
    )


def unusable(details: Details) -> str | None:
    """A sentence on its accelerators, if they are not ones that a step can ask for."""
    found = [
        f"{'' if gpu['Count'] else 'a slice of one of '}{gpu['Manufacturer']}'s {gpu['Name']} GPUs"
        for gpu in _gpus(details)
        if not _has_driver(gpu)
    ] + [words for field, words in _ACCELERATORS.items() if field in details]
    if not found:
        return None
    return f"{details['InstanceType']} has {found[0]}, for which workers have no driver."


def smallest_type(account: Account, needs: Resources) -> str | None:
    """Among a few common families, as far as the region has them."""
    families = _GPU_FAMILIES if needs.gpus else _OTHER_FAMILIES
    wanted = filters(instance_type=[f"{family}.*large" for family in families])
    fitting = [
        (has.gpus, has.cpus, families.index(name.partition(".")[0]), name)
        for details in account.find("ec2:DescribeInstanceTypes", "InstanceTypes", Filters=wanted)
        for name, has in [(details["InstanceType"], resources_of(details))]
        if room_for(needs, has)
    ]
    return str(min(fitting)[-1]) if fitting else None


def _has_nvme(details: Details) -> bool:
    return details.get("InstanceStorageInfo", {}).get("NvmeSupport") in ("required", "supported")


def _gpus(details: Details) -> list[Details]:
    return list(details.get("GpuInfo", {}).get("Gpus", ()))


def _has_driver(gpu: Details) -> bool:
    """A slice of a GPU has a count of 0, and takes NVIDIA's GRID driver."""
    return bool(gpu["Manufacturer"] == "NVIDIA" and gpu["Count"] and gpu["Name"] not in _TOO_OLD)
