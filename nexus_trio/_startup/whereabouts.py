"""Where members can be reached whose cards only say loopback.

A host may not know its own address, and learns it from the first call that comes from elsewhere. In
an elastic world that may be a joiner's, long after the cards were filled in and passed round.
"""

from collections.abc import Iterable

import msgspec

from .._addresses import LOOPBACK, join_address
from .dialing import as_ip, network_address
from .messages import Card


def hosts_of(cards: Iterable[Card]) -> dict[str, str]:
    """For each machine, an address that is not loopback, if its cards have one."""
    hosts: dict[str, str] = {}
    for card in cards:
        found = (network_address(each[0]) for each in card.addresses.values())
        for host, _ in filter(None, found):
            if not is_loopback(host):
                hosts.setdefault(card.machine, host)
    return hosts


def locate(card: Card, host: str | None) -> Card:
    """Put `host` before each loopback address. That stays, since it may be the end of a tunnel."""
    if host is None or is_loopback(host):
        return card

    def ways(address: str) -> list[str]:
        name, port = network_address(address) or ("", 0)
        return [join_address(host, port), address] if name == LOOPBACK else [address]

    addresses = {
        name: list(dict.fromkeys(way for address in each for way in ways(address)))
        for name, each in card.addresses.items()
    }
    return msgspec.structs.replace(card, addresses=addresses)


def is_loopback(host: str) -> bool:
    return (ip := as_ip(host)) is not None and ip.is_loopback
