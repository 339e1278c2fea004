"""How many threads this process should use."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from pathlib import Path


def default_threads() -> int:
    """The least of the CPU affinity, the container's quota and `OMP_NUM_THREADS`."""
    affinity = getattr(os, "sched_getaffinity", None)
    limits = [len(affinity(0)) if affinity else os.cpu_count() or 1, *quotas()]
    # OpenMP allows a list, with one count per level of nesting.
    requested = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    if requested.isdecimal() and int(requested) > 0:
        limits.append(int(requested))
    return min(limits)


def quotas(
    root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")
) -> Iterator[int]:
    """The CPU quotas, in cores, of this process's control groups and of their ancestors."""
    groups = {Path(line.split(":", 2)[-1].lstrip("/")) for line in _read(membership).splitlines()}
    for group in {Path(), *groups, *(parent for leaf in groups for parent in leaf.parents)}:
        version_1 = root / "cpu" / group
        for limit in (
            _read(root / group / "cpu.max"),
            _read(version_1 / "cpu.cfs_quota_us") + " " + _read(version_1 / "cpu.cfs_period_us"),
        ):
            match limit.split():
                case [quota, period] if quota.isdecimal():  # no limit reads "max" or "-1"
                    yield max(math.ceil(int(quota) / int(period)), 1)


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
