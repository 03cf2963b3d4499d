"""What a launcher can tell a process, and the rendezvous that follows from it."""

import hashlib
from typing import Generic, TypeVar

import attrs

from ..._addresses import join_address
from ..._errors import ConfigError

T = TypeVar("T")

# Below the ports that Linux (from 32768) and macOS (from 49152) give to outgoing connections, and
# below Kubernetes' node ports (from 30000). Every host must arrive at the same ones, so this cannot
# depend on a host's own settings.
PORTS = range(28000, 29000)
_CANDIDATES = 4


@attrs.frozen
class Fact(Generic[T]):
    value: T
    source: str  # The variable that it was read from, as a rule.


@attrs.frozen(kw_only=True)
class Placement:
    """A process's place in a launcher's job. What the launcher does not say is `None`.

    Attributes:
        local_rank: Differs between the ranks of one host, and is below their number.
        local_size: The number of ranks on this host.
        job: The same for all ranks, and for no other job on rank 0's host.
        first_host: That of rank 0. If it is one of several, they are joined with commas.
        may_be_sweep: Whether the launcher also numbers processes that never talk to each other.
    """

    launcher: str
    rank: Fact[int] | None
    size: Fact[int] | None
    local_rank: Fact[int] | None = None
    local_size: Fact[int] | None = None
    job: Fact[str] | None = None
    first_host: Fact[str] | None = None
    may_be_sweep: bool = False

    def __attrs_post_init__(self) -> None:
        if self.rank and self.size and self.rank.value >= self.size.value:
            raise ConfigError(
                f"under {self.launcher}, {self.rank.source} gives rank {self.rank.value}, but "
                f"{self.size.source} gives a world of size {self.size.value}. Ranks count from 0."
            )


def rendezvous_for(job: str, hosts: str) -> str:
    """The addresses at which a job's ranks look for each other. Any but one may be taken."""
    digest = hashlib.sha256(job.encode(errors="surrogateescape")).digest()
    free, choice = list(PORTS), int.from_bytes(digest)
    addresses = []
    for _ in range(_CANDIDATES):
        choice, index = divmod(choice, len(free))
        port = free.pop(index)
        addresses += [join_address(host, port) for host in hosts.split(",")]
    return ",".join(addresses)
