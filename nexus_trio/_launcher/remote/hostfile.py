"""Host files, as Open MPI, MPICH and Slurm's users write them."""

import ipaddress
import re
from pathlib import Path

import attrs

from ..._errors import ConfigError

MOST_SLOTS = 1024  # For one host.
_MOST_BYTES = 2**20

_HOST = re.compile(
    r"(?:(?P<user>\w[\w.$-]*)@)?(?:\[(?P<ipv6>[\w:.%]+)\]|(?P<name>\w[\w.-]*))(?::(?P<count>.*))?",
    re.ASCII,
)
_IGNORED = ("max_slots", "max-slots")
_FORMS = "A line is `host`, `host slots=N` or `host:N`, with `user@` before it if need be."


@attrs.frozen
class Host:
    name: str
    user: str | None = None
    slots: int = 1

    def __str__(self) -> str:
        return f"{self.user}@{self.name}" if self.user else self.name


def read_hostfile(path: Path, per_host: int | None = None) -> list[Host]:
    """A host that is named again gets more slots. `per_host` is for a file of bare names."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(_MOST_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"{path} cannot be read: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not in UTF-8. Save it in that encoding.") from None
    if len(text) > _MOST_BYTES:
        raise ConfigError(f"{path} has over {_MOST_BYTES} bytes, and so is no host file")
    hosts: dict[str, Host] = {}
    for number, line in enumerate(text.split("\n"), 1):
        if not (words := re.sub(r"\s*=\s*", "=", line.partition("#")[0]).split()):
            continue
        try:
            host, is_counted = _parse(words)
            known = hosts.get(host.name.lower())
            if per_host is not None and (is_counted or known):
                raise ValueError(
                    "a number or a repeated name gives a host its ranks, and so does -n"
                )
            hosts[host.name.lower()] = _added(known, host)
        except ValueError as error:
            raise ConfigError(f"line {number} of {path}, {line.strip()[:80]!r}: {error}") from None
    if not hosts:
        raise ConfigError(f"{path} names no host. {_FORMS}")
    return [attrs.evolve(each, slots=per_host or each.slots) for each in hosts.values()]


def _parse(words: list[str]) -> tuple[Host, bool]:
    """Also whether the line gives a count."""
    user, _, bare = words[0].rpartition("@")
    first = f"{user and user + '@'}[{bare}]" if _is_ipv6(bare) else words[0]
    if (match := _HOST.fullmatch(first)) is None:
        raise ValueError(f"{words[0][:80]!r} is not a host. {_FORMS}")
    counts = [] if match["count"] is None else [match["count"]]
    for word in words[1:]:
        key, _, value = word.partition("=")
        if key.lower() == "slots":
            counts.append(value)
        elif key.lower() not in _IGNORED:
            raise ValueError(f"{word[:80]!r} is not understood. {_FORMS}")
    if len(counts) > 1:
        raise ValueError("it gives two numbers of ranks. A port for ssh goes in ~/.ssh/config.")
    if counts and not re.fullmatch("0*[1-9][0-9]{0,8}", counts[0]):
        raise ValueError(f"the number of ranks must be 1 or more, and is {counts[0][:80]!r}")
    slots = int(counts[0]) if counts else 1
    return Host(match["ipv6"] or match["name"], match["user"], slots), bool(counts)


def _is_ipv6(text: str) -> bool:
    try:
        ipaddress.IPv6Address(text)
    except ValueError:
        return False
    return True


def _added(known: Host | None, host: Host) -> Host:
    if known is not None:
        if known.user != host.user:
            raise ValueError(f"an earlier line has this host as {known}")
        host = attrs.evolve(known, slots=known.slots + host.slots)
    if host.slots > MOST_SLOTS:
        raise ValueError(
            f"a host takes at most {MOST_SLOTS} ranks. A port for ssh goes in ~/.ssh/config."
        )
    return host
