"""The setting `paths`: where a rank listens for them, and which of them two ranks share."""

import logging
import socket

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


def shared_paths(transport: str, one: RankInfo, other: RankInfo) -> list[int]:
    prefix = path_key(transport, 0).removesuffix("0")
    shared = (key for key in one.addresses if key in other.addresses and key.startswith(prefix))
    return [int(key.removeprefix(prefix)) for key in shared]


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
        known = ", ".join(name for _, name in socket.if_nameindex() if _address_of(name))
        text = f"`paths` names {missing}, but this host's interfaces with IPv4 are {known}"
        if not found:
            raise ConfigError(text)
        logger.warning("%s. It uses its other paths.", text)
    return found


def _address_of(name: str) -> str | None:
    return name if as_ip(name) is not None else address_of_interface(name)
