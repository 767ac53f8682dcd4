"""How a task process's allocators, glibc's and Polars' jemalloc, treat memory that is freed.

Fresh memory costs a fault for every page, which on a virtual machine can cost more than the work
done in it. So a process with room keeps what one batch frees for the next.
"""

from collections.abc import Mapping

_ROOMY_BYTES = 2 << 30
_KEEP = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(256 << 20),
    "_RJEM_MALLOC_CONF": "dirty_decay_ms:2000,oversize_threshold:0",
}
_RETURN = {
    "MALLOC_MMAP_THRESHOLD_": str(4 << 20),
    "_RJEM_MALLOC_CONF": "dirty_decay_ms:50,muzzy_decay_ms:0",
}


def allocator_settings(budget_bytes: int) -> Mapping[str, str]:
    return _KEEP if budget_bytes >= _ROOMY_BYTES else _RETURN
