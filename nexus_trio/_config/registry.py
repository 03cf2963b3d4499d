"""Loads and checks the transports that the settings ask for. None is imported before that."""

import logging
from importlib.metadata import EntryPoint

from .._errors import ConfigError, NexusError, TransportUnavailable, summarize
from .._transport import Traits
from .installed import DEFAULT_TRANSPORTS, installed_transports, name_provider, transport_name
from .plugin import API_VERSION, Transport
from .settings import Config

logger = logging.getLogger("nexus_trio")


class BrokenPlugin(Exception):
    """A transport's package is at fault, and not this host."""


def load_transports(config: Config) -> dict[str, Transport]:
    """The transports that can run here, by name, in order of preference."""
    names = [transport_name(wanted) for wanted in config.transports]
    if twice := [name for name in names if names.count(name) > 1]:
        raise ConfigError(
            f"two of the transports are called {twice[0]!r}, and ranks tell them apart by name. "
            "Rename one."
        )
    by_name = any(isinstance(wanted, str) for wanted in config.transports)
    installed = installed_transports() if by_name else {}
    transports = {}
    for name, wanted in zip(names, config.transports, strict=True):
        try:
            transports[name] = load_transport(config, wanted, installed)
        except Exception as error:
            skip_transport(config, name, error)
    return transports


def load_transport(
    config: Config, wanted: str | type, installed: dict[str, list[EntryPoint]]
) -> Transport:
    """Raises `BrokenPlugin`, or whatever the transport's own ``__init__`` does."""
    plugin = _import(wanted, installed) if isinstance(wanted, str) else wanted
    version = getattr(plugin, "api_version", None)
    if version != API_VERSION:
        raise BrokenPlugin(
            f"its api_version is {version!r}, and this nexus-trio needs {API_VERSION}. Install "
            "releases of the two that agree."
        )
    transport: Transport = plugin(config)
    if not isinstance(getattr(transport, "traits", None), Traits):
        raise BrokenPlugin("its `traits` is not a nexus_trio.Traits")
    for method in ("listen", "connect", *(["open_link"] if transport.traits.device else [])):
        if not callable(getattr(transport, method, None)):
            raise BrokenPlugin(f"it has no method `{method}`")
    return transport


def skip_transport(config: Config, name: str, error: Exception) -> None:
    """Go on without a transport that does not work, unless the user asked for it by name.

    One that cannot run here is routine. One that is faulty is worth a warning, since the job may
    be much slower without it.
    """
    if isinstance(error, ConfigError):
        raise error
    if config.transports != DEFAULT_TRANSPORTS:
        message = f"transport {name!r} cannot be used: {explain(error)}"
        raise TransportUnavailable(message) from error
    level = logging.DEBUG if isinstance(error, TransportUnavailable) else logging.WARNING
    logger.log(level, "transport %r is skipped: %s", name, explain(error))


def explain(error: Exception) -> str:
    """Why a transport cannot be used, given what it raised."""
    return str(error) if isinstance(error, BrokenPlugin | NexusError) else summarize(error)


def _import(name: str, installed: dict[str, list[EntryPoint]]) -> type:
    entries = installed.get(name)
    if not entries:
        known = ", ".join(sorted(installed)) or "none"
        raise TransportUnavailable(f"no installed package provides it. Installed: {known}.")
    if len({entry.value for entry in entries}) > 1:
        raise BrokenPlugin(f"{_name_claimants(entries)} claim that name. Keep only one.")
    try:
        plugin: type = entries[0].load()
    except TransportUnavailable:
        raise
    except (Exception, SystemExit) as error:
        message = f"{_name_claimants(entries)} cannot be imported: {summarize(error)}"
        raise BrokenPlugin(message) from error
    return plugin


def _name_claimants(entries: list[EntryPoint]) -> str:
    """Only for errors: reading a package's name takes milliseconds."""
    claims = {entry.value: f"{name_provider(entry)} ({entry.value})" for entry in entries}
    return " and ".join(sorted(claims.values()))
