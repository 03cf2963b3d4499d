"""The setting `paths`: where a rank listens for them, and which of them two ranks share."""

import ipaddress
import logging
import socket
from contextlib import suppress

from .._config.parsers import MAX_PATHS
from .._errors import ConfigError
from .._site import is_simulated
from .._sockets import address_of_interface
from .._transport import Traits
from .dialing import as_ip
from .messages import RankInfo

logger = logging.getLogger("nexus_trio")


def can_stripe(traits: Traits) -> bool:
    """A link that encrypts by itself, as QUIC's does, need not keep all its frames in order."""
    return not (traits.same_host or traits.device or traits.encrypted or is_simulated())


def path_key(transport: str, number: int) -> str:
    """In `RankInfo.addresses`, in place of the transport's name."""
    return f"{transport}, path {number}"


def paths_of(transport: str, info: RankInfo) -> set[int]:
    return {n for n in range(1, MAX_PATHS + 1) if path_key(transport, n) in info.addresses}


def name_path(setting: str | None, number: int) -> str:
    names = (setting or "").split(",")
    return f"path {number}" + ("" if names[0].isdecimal() else f" ({names[number - 1]})")


def find_paths(setting: str | None, host: str) -> dict[int, str]:
    """This host's address on each path that it has, for a rank that listens on `host`."""
    if setting is None or setting == "1":
        return {}
    if setting.isdecimal():
        return dict.fromkeys(range(1, int(setting) + 1), host)
    names = dict(enumerate(setting.split(","), 1))
    if (ip := as_ip(host)) is not None and ip.is_loopback:  # Its job is not to leave the host.
        return dict.fromkeys(names, host)
    found = {number: each for number, name in names.items() if (each := _address_of(name))}
    if missing := ", ".join(dict.fromkeys(names[each] for each in names if each not in found)):
        own = {name: address_of_interface(name) for _, name in socket.if_nameindex()}
        known = ", ".join(f"{name} ({address})" for name, address in own.items() if address)
        text = f"`paths` names {missing}, which this host lacks. With IPv4 it has {known}"
        if not found:
            raise ConfigError(text)
        logger.warning("%s. It uses its other paths.", text)
    return found


def _address_of(name: str) -> str | None:
    """In a subnet, it is the one from which the kernel would send there. Nothing is sent."""
    try:
        subnet = ipaddress.ip_network(name)
    except ValueError:
        return address_of_interface(name)
    family = socket.AF_INET if subnet.version == 4 else socket.AF_INET6
    with suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as sock:
        sock.connect((str(subnet[min(1, subnet.num_addresses - 1)]), 1))
        if ipaddress.ip_address(own := sock.getsockname()[0]) in subnet:
            return str(own)
    return None
