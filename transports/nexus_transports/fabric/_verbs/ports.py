"""Reads /sys/class/infiniband, which the kernel's sysfs-class-infiniband documents.

libibverbs tells the same, but the binding lacks the call that gives a GID's type.
"""

import itertools
from collections.abc import Iterable, Iterator
from contextlib import suppress
from ipaddress import IPv6Address
from pathlib import Path

import attrs

from nexus_trio import TransportUnavailable

SYSFS = Path("/sys/class/infiniband")

_EMPTY = ("", IPv6Address("::").exploded, IPv6Address("fe80::").exploded)  # Entries for no GID.
_LONGEST_GAP = 32  # That addresses which have been removed are taken to leave in a table.


@attrs.frozen
class Port:
    """A port that is up, with one of its GIDs. `interfaces` are those of IP over InfiniBand."""

    device: str
    number: int
    gid_index: int
    gid: IPv6Address
    kind: str  # "InfiniBand", "RoCE v2", or what sysfs calls the type of a GID that was asked for.
    rate: float  # In Gbit/s.
    interfaces: tuple[str, ...]

    @property
    def is_infiniband(self) -> bool:
        return self.kind == "InfiniBand"

    def __str__(self) -> str:
        gid = self.gid.ipv4_mapped or self.gid
        return f"{self.device} port {self.number}, {self.kind}, GID {self.gid_index} ({gid})"


def find_ports(devices: list[str], number: int | None, gid_index: int | None) -> list[Port]:
    """All that fit the arguments which are given. Without any it raises, and says why."""
    present = sorted(each.name for each in SYSFS.glob("*"))
    if not present:
        raise TransportUnavailable(f"this host has no RDMA device: {SYSFS} shows none")
    found: list[Port] = []
    reasons = [f"there is no {x}, only {', '.join(present)}" for x in devices if x not in present]
    for device in [each for each in devices or present if each in present]:
        folders = sorted((SYSFS / device).glob(f"ports/{'*' if number is None else number}"))
        if not folders:
            reasons.append(f"{device} has no port {number}")
        for folder in folders:
            if (state := _read(folder / "state").partition(": ")[2]) != "ACTIVE":
                reasons.append(f"{device} port {folder.name} is {state}")
            elif ports := list(_with_gids(folder, gid_index)):
                found += ports
            else:
                lack = "RoCE v2 GID, as its interface needs an IP address"
                lack = lack if gid_index is None else f"GID {gid_index}"
                reasons.append(f"{device} port {folder.name} has no {lack}")
    if not found:
        raise TransportUnavailable(f"no RDMA port can be used: {'; '.join(reasons)}")
    return found


def _with_gids(folder: Path, wanted: int | None) -> Iterator[Port]:
    device, number = folder.parents[1], int(folder.name)
    is_infiniband = _read(folder / "link_layer") == "InfiniBand"
    rate = float(_read(folder / "rate").partition(" ")[0] or 0)
    searches = wanted is None and not is_infiniband
    for index, gid in _read_gids(folder, itertools.count() if searches else [wanted or 0]):
        if is_infiniband:
            kind, names = "InfiniBand", _ip_interfaces(device, number)
        else:
            kind, names = _read(folder / f"gid_attrs/types/{index}"), []
        if is_infiniband or kind == "RoCE v2" or wanted is not None:
            yield Port(device.name, number, index, gid, kind, rate, tuple(names))


def _read_gids(folder: Path, indices: Iterable[int]) -> Iterator[tuple[int, IPv6Address]]:
    """A table may have a thousand entries, which the kernel fills from its start."""
    last = 0
    for index in indices:
        if (text := _read(folder / f"gids/{index}")) not in _EMPTY:
            yield (last := index), IPv6Address(text)
        elif index > last + _LONGEST_GAP:
            return


def _ip_interfaces(device: Path, number: int) -> list[str]:
    """Those of IP over InfiniBand, which count the device's ports from 0."""
    return [x.name for x in device.glob("device/net/*") if _read(x / "dev_port") == str(number - 1)]


def _read(path: Path) -> str:
    """The files of an entry that is not in use exist, but cannot be read."""
    with suppress(OSError):
        return path.read_text().strip()
    return ""
