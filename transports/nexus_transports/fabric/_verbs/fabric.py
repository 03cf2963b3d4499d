"""`VerbsFabric`."""

import importlib.util
import os
import re
from ipaddress import ip_address

from nexus_trio import ConfigError, TransportUnavailable
from nexus_trio._internal import address_of_interface

from .._protocols import Endpoint
from .memlock import check_room
from .ports import Port, find_ports

_PORT, _GID_INDEX = "NEXUS_TRIO_FABRIC_PORT", "NEXUS_TRIO_FABRIC_GID_INDEX"


class VerbsFabric:
    """A `Fabric` whose devices are called as `choose` calls them."""

    def __init__(self, ports: list[Port]) -> None:
        self._ports = {str(port): port for port in ports}

    def choose(self, own_address: str) -> str:
        """The best port for a link whose side channel has that address at this end.

        InfiniBand goes first, as in NCCL. Then comes the port with that address, so that the user's
        choice of a network for TCP, or of several `paths`, holds for RDMA too.
        """
        own = ip_address(own_address.partition("%")[0].removeprefix("::ffff:"))

        def merit(port: Port) -> tuple[float, ...]:
            if port.is_infiniband:
                return True, str(own) in map(address_of_interface, port.interfaces), port.rate
            ipv4, is_routed = port.gid.ipv4_mapped, not port.gid.is_link_local
            return False, own == (ipv4 or port.gid), bool(ipv4), is_routed, port.rate

        return str(max(self._ports.values(), key=merit))

    def describe(self) -> str:
        first = self.choose("0.0.0.0")
        others = {(each.device, each.number) for each in self._ports.values()}
        return first + (f", and {len(others) - 1} more port(s)" if len(others) > 1 else "")

    def open(self, device: str, rank: int | None, peer: int | None) -> Endpoint:
        from .endpoint import VerbsEndpoint

        return VerbsEndpoint(self._ports[device])


def load_verbs(devices: str) -> VerbsFabric:
    """`devices` are names with commas, or none for any. Raises `TransportUnavailable`."""
    ports = find_ports(devices.replace(",", " ").split(), _number(_PORT), _number(_GID_INDEX))
    if importlib.util.find_spec("ibverbs") is None:
        raise TransportUnavailable(
            f"this host has {ports[0].device}, but the binding to libibverbs is missing: "
            "pip install 'nexus-trio[rdma]'"
        )
    check_room(1)
    from .endpoint import visible_devices

    visible = visible_devices()
    if not (usable := [port for port in ports if port.device in visible]):
        raise TransportUnavailable(
            f"libibverbs does not see {ports[0].device}. Install its driver, which Debian has in "
            "ibverbs-providers, and let a container have /dev/infiniband"
        )
    return VerbsFabric(usable)


def _number(variable: str) -> int | None:
    if not (text := os.environ.get(variable, "").strip()):
        return None
    if not re.fullmatch("[0-9]{1,3}", text):
        raise ConfigError(f"{variable} = {text!r} is not valid: expected a whole number")
    return int(text)
