"""Sets up a link on a fabric, over a TCP stream that then stays as its side channel."""

import os
import pkgutil
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, ExitStack, asynccontextmanager
from typing import Any, cast

import trio

from nexus_trio import Config, ConfigError, Traits, TransportUnavailable
from nexus_trio.lowlevel import Link

from ..tcp import TcpTransport
from ._link import CLOSING_TIME, FabricLink, explain
from ._protocols import Fabric
from ._side import Destination, Failed, Hello, Ready, SideChannel
from ._verbs import VerbsFabric, load_verbs

_BACKEND = "NEXUS_TRIO_FABRIC_BACKEND"
_DEVICE = "NEXUS_TRIO_FABRIC_DEVICE"


class FabricTransport:
    """Carries frames over libibverbs, or the `Fabric` of the environment or of `using`."""

    api_version = 1
    traits = Traits(lifeline=True)

    _chosen: tuple[Fabric, str] | None = None

    def __init__(self, config: Config) -> None:
        self._fabric, self._device = self._chosen or _from_environment()
        self._rank = config.rank
        self._tcp = TcpTransport(config)

    @classmethod
    def using(cls, fabric: Fabric, device: str) -> type["FabricTransport"]:
        """A transport for `Config.transports`, on that device of that fabric."""
        if not _is_fabric(fabric):
            raise TypeError(f"fabric must be an object with an open method, not {fabric!r}")
        if not isinstance(device, str):
            raise TypeError(f"device must be a str, not {type(device).__name__}")
        if not device:
            raise ValueError("the device's name is empty")
        # The core calls a transport by the name of its class.
        return type("fabric", (cls,), {"_chosen": (fabric, device)})

    def describe(self) -> str:
        """For ``nexus-trio doctor``."""
        if isinstance(self._fabric, VerbsFabric):
            return self._fabric.describe()
        return f"device {self._device} of {type(self._fabric).__name__}"

    def listen(self, host: str) -> AbstractAsyncContextManager[tuple[str, trio.abc.Listener[Any]]]:
        return self._tcp.listen(host)

    def connect(self, address: str) -> AbstractAsyncContextManager[trio.abc.Stream]:
        return self._tcp.connect(address)

    @asynccontextmanager
    async def open_link(self, stream: trio.abc.Stream, *, dialed: bool) -> AsyncIterator[Link]:
        """As `Transport` describes it."""
        side = SideChannel(stream)
        with ExitStack() as resources:
            try:
                link = await self._shake_hands(side, self._device_for(stream), dialed, resources)
            except Exception as error:
                with trio.move_on_after(CLOSING_TIME):
                    await side.send(Failed.because(explain(error)))
                raise
            async with link.running():
                yield link

    def _device_for(self, stream: trio.abc.Stream) -> str:
        if not isinstance(self._fabric, VerbsFabric):
            return self._device
        assert isinstance(stream, trio.SocketStream)
        return self._fabric.choose(stream.socket.getsockname()[0])

    async def _shake_hands(
        self, side: SideChannel, device: str, dialed: bool, resources: ExitStack
    ) -> FabricLink:
        async def swap(note: Any) -> Any:
            # The ends take turns, so the stream need not buffer anything.
            if dialed:
                await side.send(note)
            theirs = await side.receive(type(note))
            if not dialed:
                await side.send(note)
            return theirs

        peer = (await swap(Hello(self._rank))).rank
        endpoint = self._fabric.open(device, self._rank, peer)
        resources.callback(endpoint.close)
        endpoint.connect((await swap(Destination(endpoint.destination))).destination)
        link = FabricLink(endpoint, side, "the peer" if peer is None else f"rank {peer}")
        await swap(Ready())
        if isinstance(self._fabric, VerbsFabric):
            await cast(Any, endpoint).try_route()
            await swap(Ready())
        return link


def _is_fabric(value: object) -> bool:
    return isinstance(value, Fabric) and not isinstance(value, type)


def _from_environment() -> tuple[Fabric, str]:
    """The device is empty for libibverbs, which has one chosen for each link."""
    name, device = (os.environ.get(each, "").strip() for each in (_BACKEND, _DEVICE))
    if not name:
        return load_verbs(device), ""
    try:
        fabric = pkgutil.resolve_name(name)
    except (AttributeError, ImportError, ValueError) as error:
        raise TransportUnavailable(
            f"{_BACKEND} = {name!r} cannot be loaded as module:attribute: {error}"
        ) from error
    if not _is_fabric(fabric):
        raise ConfigError(
            f"{_BACKEND} = {name!r} is not valid: expected an object with an open method, such as "
            f"an instance of a Fabric class, but it is {fabric!r}"
        )
    if not device:
        raise ConfigError(f"{_BACKEND} is set, so set {_DEVICE} to the name of the device to use")
    return fabric, device
