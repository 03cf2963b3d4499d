"""What a launcher can tell a process, and the rendezvous that follows from it."""

import hashlib
import os
import re
from typing import Generic, TypeVar

import attrs

from .._addresses import join_address
from .._errors import ConfigError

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
    """A process's place in a launcher's job. What the launcher does not say is `None`."""

    launcher: str
    rank: Fact[int]
    size: Fact[int] | None
    local_rank: int = 0
    job: Fact[str] | None  # The same for all ranks, and for no other job on rank 0's host.
    first_host: Fact[str] | None  # That of rank 0.

    def __attrs_post_init__(self) -> None:
        if self.size is not None and self.rank.value >= self.size.value:
            raise ConfigError(
                f"under {self.launcher}, {self.rank.source} gives rank {self.rank.value}, but "
                f"{self.size.source} gives a world of size {self.size.value}. Ranks count from 0."
            )


@attrs.frozen
class Variables:
    """Reads the variables of one launcher, and names it when they are not what it would set."""

    launcher: str

    def text(self, name: str) -> Fact[str]:
        if not (value := os.environ.get(name, "").strip()):
            raise self._error(f"{name} is not set")
        return Fact(value, name)

    def number(self, name: str) -> Fact[int]:
        if not re.fullmatch("[0-9]{1,18}", value := self.text(name).value):
            raise self._error(f"{name} = {value!r} is not a whole number")
        return Fact(int(value), name)

    def _error(self, fault: str) -> ConfigError:
        return ConfigError(
            f"this process seems to run under {self.launcher}, but {fault}. Set "
            "NEXUS_TRIO_RENDEZVOUS, NEXUS_TRIO_SIZE and NEXUS_TRIO_RANK to do without a launcher, "
            "or NEXUS_TRIO_SIZE=1 to run alone."
        )


def rendezvous_for(job: str, host: str) -> str:
    """The addresses at which a job's ranks look for each other. Any but one may be taken."""
    digest = hashlib.sha256(job.encode(errors="surrogateescape")).digest()
    free, choice = list(PORTS), int.from_bytes(digest)
    addresses = []
    for _ in range(_CANDIDATES):
        choice, index = divmod(choice, len(free))
        addresses.append(join_address(host, free.pop(index)))
    return ",".join(addresses)
