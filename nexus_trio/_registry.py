"""Finds transports through their entry points. Nothing is scanned or imported until it is asked."""

import logging
from importlib.metadata import EntryPoint, entry_points
from typing import TYPE_CHECKING

from ._errors import ConfigError, TransportUnavailable, summarize
from ._transport import API_VERSION, Traits, Transport

if TYPE_CHECKING:
    from ._config import Config

DEFAULT_TRANSPORTS = ("cuda_ipc", "shm", "tcp", "quic")
_GROUP = "nexus_trio.transports"

logger = logging.getLogger("nexus_trio")


def installed_transports() -> dict[str, list[EntryPoint]]:
    """The entry points that claim each name."""
    found: dict[str, list[EntryPoint]] = {}
    for entry in entry_points(group=_GROUP):
        found.setdefault(entry.name, []).append(entry)
    return found


def transport_name(wanted: str | type) -> str:
    return wanted if isinstance(wanted, str) else wanted.__name__


def load_transports(config: "Config") -> dict[str, Transport]:
    """The transports that can run here, by name, in order of preference."""
    installed = installed_transports()
    transports = {}
    for wanted in config.transports:
        name = transport_name(wanted)
        try:
            plugin = _import(name, installed) if isinstance(wanted, str) else wanted
            transports[name] = _instantiate(plugin, config)
        except Exception as error:
            skip_transport(config, name, error)
    return transports


def skip_transport(config: "Config", name: str, error: Exception) -> None:
    """Go on without a transport that does not work, unless the user asked for it by name."""
    if isinstance(error, ConfigError):
        raise error
    reason = str(error) if isinstance(error, TransportUnavailable) else summarize(error)
    if config.transports != DEFAULT_TRANSPORTS:
        raise TransportUnavailable(f"transport {name!r} cannot be used: {reason}") from error
    logger.debug("transport %r is skipped: %s", name, reason)


def _import(name: str, installed: dict[str, list[EntryPoint]]) -> type:
    entries = installed.get(name)
    if not entries:
        known = ", ".join(sorted(installed)) or "none"
        raise TransportUnavailable(f"no installed package provides it. Installed: {known}.")
    targets = sorted({entry.value for entry in entries})
    if len(targets) > 1:
        raise TransportUnavailable(f"{' and '.join(targets)} claim that name. Keep only one.")
    plugin: type = entries[0].load()
    return plugin


def _instantiate(plugin: type, config: "Config") -> Transport:
    version = getattr(plugin, "api_version", None)
    if version != API_VERSION:
        raise TransportUnavailable(
            f"its api_version is {version!r}, and this nexus-trio needs {API_VERSION}"
        )
    transport: Transport = plugin(config)
    if not isinstance(getattr(transport, "traits", None), Traits):
        raise TransportUnavailable("its `traits` is not a nexus_trio.Traits")
    return transport
