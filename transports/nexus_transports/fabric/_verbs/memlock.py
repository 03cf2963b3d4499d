"""Registered memory is pinned, and counts against ``ulimit -l``."""

import re
import resource
from pathlib import Path

from nexus_trio import TransportUnavailable

from .._pipe import DEPTH
from .._pool import SIZES

PER_LINK = 2 * DEPTH * sum(SIZES) + 2**20  # Its frames at most, and room for its queues.
ADVICE = (
    "Raise `ulimit -l` to unlimited: memlock in /etc/security/limits.conf, LimitMEMLOCK in "
    "systemd, or --ulimit memlock=-1 in Docker"
)

_CAP_IPC_LOCK = 14


def check_room(links: int) -> None:
    """A link registers memory only as it needs it, but must not find out in mid-job."""
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    if limit != resource.RLIM_INFINITY and limit < links * PER_LINK and not _is_exempt():
        raise TransportUnavailable(
            f"this process may lock {limit // 1024} KiB of memory, and {links} RDMA link(s) may "
            f"need {links * PER_LINK // 1024} KiB. {ADVICE}"
        )


def _is_exempt() -> bool:
    """The capability counts only in the first user namespace, which maps every user to itself."""
    if Path("/proc/self/uid_map").read_text().split() != ["0", "0", str(2**32 - 1)]:
        return False
    (mask,) = re.findall(r"^CapEff:\s*(\w+)", Path("/proc/self/status").read_text(), re.MULTILINE)
    return bool(int(mask, 16) >> _CAP_IPC_LOCK & 1)
