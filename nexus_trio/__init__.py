"""A distributed runtime for Python on trio: a job is one nursery that spans processes."""

import importlib as _importlib
import typing as _typing

if _typing.TYPE_CHECKING:
    from ._arrays.registry import register_type
    from ._blocking import open_blocking_world
    from ._communicator import Communicator
    from ._config.settings import Config
    from ._errors import (
        AuthError,
        CollectiveAborted,
        CollectiveMismatch,
        CollectiveTimeout,
        ConfigError,
        Evicted,
        NexusError,
        PeerFailed,
        QuorumLost,
        RemoteError,
        TransportUnavailable,
    )
    from ._launcher.launch import launch
    from ._local import run_local
    from ._member import Member
    from ._remote.caller import call, open_remote_nursery, open_remote_stream
    from ._remote.client import Client, open_client
    from ._remote.server import serve
    from ._shared import shared_zeros
    from ._transport import Traits
    from ._world import open_world

__all__ = [
    "AuthError",
    "Client",
    "CollectiveAborted",
    "CollectiveMismatch",
    "CollectiveTimeout",
    "Communicator",
    "Config",
    "ConfigError",
    "Evicted",
    "Member",
    "NexusError",
    "PeerFailed",
    "QuorumLost",
    "RemoteError",
    "Traits",
    "TransportUnavailable",
    "call",
    "launch",
    "open_blocking_world",
    "open_client",
    "open_remote_nursery",
    "open_remote_stream",
    "open_world",
    "register_type",
    "run_local",
    "serve",
    "shared_zeros",
]

# Names load on first use, since pytest imports this package for its plugin in every project.
_MODULES = {
    "Client": "._remote.client",
    "Communicator": "._communicator",
    "Config": "._config.settings",
    "Member": "._member",
    "Traits": "._transport",
    "call": "._remote.caller",
    "launch": "._launcher.launch",
    "open_blocking_world": "._blocking",
    "open_client": "._remote.client",
    "open_remote_nursery": "._remote.caller",
    "open_remote_stream": "._remote.caller",
    "open_world": "._world",
    "register_type": "._arrays.registry",
    "run_local": "._local",
    "serve": "._remote.server",
    "shared_zeros": "._shared",
}

if not _typing.TYPE_CHECKING:  # Or a type checker would accept any name.

    def __getattr__(name: str) -> object:
        if name in ("lowlevel", "testing"):
            return _importlib.import_module(f".{name}", __name__)
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = _importlib.import_module(_MODULES.get(name, "._errors"), __name__)
        value = globals()[name] = getattr(module, name)
        return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
