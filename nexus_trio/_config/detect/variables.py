"""Reads a launcher's environment variables."""

import os
import re

import attrs

from ..._errors import ConfigError
from .placement import Fact, Placement


def raw(name: str) -> str:
    """The text of a variable, which is empty if it is not set."""
    return os.environ.get(name, "").strip()


def are_set(*names: str) -> bool:
    return all(map(raw, names))


@attrs.frozen
class Variables:
    """Reads the variables of one launcher, and names it when they are not what it would set."""

    launcher: str

    def text(self, name: str) -> Fact[str]:
        if not are_set(name):
            raise self.error(f"{name} is not set")
        return Fact(raw(name), name)

    def number(self, name: str) -> Fact[int]:
        if not re.fullmatch("[0-9]{1,18}", value := self.text(name).value):
            raise self.error(f"{name} = {value!r} is not a whole number")
        return Fact(int(value), name)

    def number_if_set(self, name: str) -> Fact[int] | None:
        return self.number(name) if are_set(name) else None

    def host_if_set(self, name: str) -> Fact[str] | None:
        """Of a list with a host on each line, the first."""
        return Fact(raw(name).splitlines()[0].strip("[]"), name) if are_set(name) else None

    def job_if_set(self, *names: str) -> Fact[str] | None:
        """A name for the job, from the variables that tell it from the launcher's other jobs."""
        if not (names and are_set(*names)):
            return None
        return Fact(" ".join([self.launcher, *map(raw, names)]), ", ".join(names))

    def error(self, fault: str) -> ConfigError:
        return ConfigError(
            f"this process seems to run under {self.launcher}, but {fault}. Set "
            "NEXUS_TRIO_RENDEZVOUS, NEXUS_TRIO_SIZE and NEXUS_TRIO_RANK to do without a launcher, "
            "or NEXUS_TRIO_SIZE=1 to run alone."
        )


def read_placement(
    launcher: str,
    *,
    rank: str,
    size: str = "",
    local_rank: str = "",
    local_size: str = "",
    job: tuple[str, ...] = (),
    first_host: str = "",
) -> Placement | None:
    """For a launcher that has a plain variable for each fact. The arguments are their names.

    The variable for the rank shows that the launcher is there. Any other may be missing.
    """
    if not are_set(rank):
        return None
    read = Variables(launcher)
    return Placement(
        launcher=launcher,
        rank=read.number(rank),
        size=read.number_if_set(size),
        local_rank=read.number_if_set(local_rank),
        local_size=read.number_if_set(local_size),
        job=read.job_if_set(*job),
        first_host=read.host_if_set(first_host),
    )
