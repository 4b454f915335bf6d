"""How much memory there is for caches."""

from contextlib import suppress
from pathlib import Path

import psutil

_CONTAINER_LIMITS = ("memory.max", "memory/memory.limit_in_bytes")  # Under cgroups v2 and v1.


def memory_beside(weights: int) -> int:
    """What these leave of the machine's memory, or of a container's, and at least a quarter.

    Weights that are mapped from a file needn't all be in memory, so they may be larger.
    """
    total: int = psutil.virtual_memory().total
    for name in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # No limit reads as "max".
            total = min(total, int(Path("/sys/fs/cgroup", name).read_text()))
    return max(total - weights, total // 4)
