"""The addresses that a rank advertises, and their completion if it has given only loopback.

A host may not know its own address, and learns it from the first call that comes from elsewhere. In
an elastic world that may be a joiner's, long after each `RankInfo` was passed round.
"""

from collections.abc import Iterable

import msgspec

from .._addresses import LOOPBACK, join_address, split_address
from .dialing import as_ip, network_address
from .messages import RankInfo


def advertised(setting: str | None, own_address: str, address: str) -> list[str]:
    """What to tell peers of a listener's `address`, under `Config.advertise`."""
    if (parts := network_address(address)) is None:
        return [address]
    host, port = parts
    if setting is not None:
        told = map(split_address, setting.split(","))
        return [join_address(name, other_port or port) for name, other_port in told]
    ip = as_ip(host)
    return [join_address(own_address, port) if ip and ip.is_unspecified else address]


def hosts_of(infos: Iterable[RankInfo]) -> dict[str, str]:
    """For each machine, an address that is not loopback, if a rank on it advertises one."""
    hosts: dict[str, str] = {}
    for info in infos:
        found = (network_address(each[0]) for each in info.addresses.values())
        for host, _ in filter(None, found):
            if not is_loopback(host):
                hosts.setdefault(info.machine, host)
    return hosts


def locate(info: RankInfo, host: str | None) -> RankInfo:
    """Put `host` before each loopback address. That stays, since it may be the end of a tunnel."""
    if host is None or is_loopback(host):
        return info

    def ways(address: str) -> list[str]:
        name, port = network_address(address) or ("", 0)
        return [join_address(host, port), address] if name == LOOPBACK else [address]

    addresses = {
        name: list(dict.fromkeys(way for address in each for way in ways(address)))
        for name, each in info.addresses.items()
    }
    return msgspec.structs.replace(info, addresses=addresses)


def is_loopback(host: str) -> bool:
    return (ip := as_ip(host)) is not None and ip.is_loopback
