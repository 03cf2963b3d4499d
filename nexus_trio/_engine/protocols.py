"""What every subsystem may use of the engine and the communicator in `worlds/`, which own it.

Messages, collectives and failure detection each extend these with what only they need.
"""

from typing import Protocol

from .._config.settings import Config
from .._errors import NexusError
from .activity import Activity
from .causes import Cause
from .lifecycle import Lifecycle
from .peer import Peer, Peers
from .persistent import Requests
from .waiting import Waiting


class EngineCore(Protocol):
    config: Config
    me: Peer
    peers: Peers
    lifecycle: Lifecycle
    waiting: Waiting
    activity: Activity


class GroupCore(Protocol):
    context: int
    timeout: float
    persistent_requests: Requests

    @property
    def closed(self) -> bool: ...

    def check_open(self) -> None: ...

    def error(self, cause: Cause, operation: str) -> NexusError: ...
