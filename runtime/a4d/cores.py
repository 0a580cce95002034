"""The number of cores that this process may use."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

CGROUP_ROOT, CGROUP_MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# The hierarchy's directory, and the files that hold the quota and its period, in cgroup v2 and v1.
QUOTA_FILES = {"": ("cpu.max",), "cpu": ("cpu.cfs_quota_us", "cpu.cfs_period_us")}


def count_available_cores() -> int:
    """Return the size of the affinity mask, or the cgroup's CPU quota rounded up, whichever is lower."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([count, *_read_quotas()])


def _read_quotas() -> Iterator[int]:
    """An ancestor's quota applies too. In a container, the process's own group may be mounted at the root."""
    with suppress(OSError):
        for line in CGROUP_MEMBERSHIP.read_text(errors="surrogateescape").splitlines():
            _, controllers, group = line.split(":", 2)
            path = PurePosixPath(group.lstrip("/"))
            for hierarchy in QUOTA_FILES.keys() & controllers.split(","):
                for ancestor in (path, *path.parents):
                    with suppress(OSError, ValueError):  # the file is absent, or holds "max"
                        files = (CGROUP_ROOT / hierarchy / ancestor / name for name in QUOTA_FILES[hierarchy])
                        quota, period = map(int, " ".join(file.read_text() for file in files).split())
                        if quota > 0:
                            yield math.ceil(quota / period)
