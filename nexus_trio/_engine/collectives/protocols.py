"""What a `CollectiveCall` needs of its communicator and its engine."""

from typing import Protocol

from ..._topology import Network
from ..links.port import Port
from ..peer import Peer
from ..protocols import EngineCore, GroupCore
from .calls import Calls


class CallEngine(EngineCore, Protocol):
    calls: Calls


class CallGroup(GroupCore, Protocol):
    rank: int
    size: int
    peers: tuple[Peer, ...]
    others: tuple[Peer, ...]
    ranks: dict[Peer, int]
    ports: tuple[Port, ...]
    is_discarded: bool

    @property
    def engine(self) -> CallEngine: ...

    @property
    def network(self) -> Network: ...
