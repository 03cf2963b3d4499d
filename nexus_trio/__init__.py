"""A distributed runtime for Python on trio: a job is one nursery that spans processes."""

from ._blocking import open_blocking_world
from ._communicator import Communicator
from ._config import Config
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
from ._remote.caller import call, open_remote_nursery
from ._remote.server import serve
from ._transport import Traits
from ._world import open_world

__all__ = [
    "AuthError",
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
    "open_remote_nursery",
    "open_world",
    "run_local",
    "serve",
]

# Tracebacks should show the names that users import.
for _error in (NexusError, *NexusError.__subclasses__()):
    _error.__module__ = __name__
del _error
