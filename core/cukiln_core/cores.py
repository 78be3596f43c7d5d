"""How many cores this process can keep busy."""

import contextlib
import math
import os
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")


def usable_cores(root: Path = _CGROUPS, membership: Path = Path("/proc/self/cgroup")) -> int:
    """Counts the cores that this process may use, within its cgroup's quota.

    A container's quota is often far below the cores that it sees.
    """
    cores, folders = len(os.sched_getaffinity(0)), [root]
    with contextlib.suppress(OSError):
        own = Path(membership.read_text().partition("0::")[2].strip().lstrip("/"))
        folders += (root / each for each in (own, *own.parents))
    version_1 = [root / "cpu/cpu.cfs_quota_us", root / "cpu/cpu.cfs_period_us"]
    for files in (version_1, *([folder / "cpu.max"] for folder in folders)):
        with contextlib.suppress(OSError, ValueError):  # "max" where there is no quota
            quota, period = map(int, " ".join(file.read_text() for file in files).split())
            cores = min(cores, math.ceil(quota / period)) if quota > 0 else cores
    return cores
