"""What an `Exchange` needs of its communicator and its engine."""

from typing import Protocol

from ..peer import Peer
from ..protocols import EngineCore, GroupCore
from .inbox import Inbox
from .outbound import Outbound


class MessageEngine(EngineCore, Protocol):
    inbox: Inbox
    outbound: Outbound


class MessageGroup(GroupCore, Protocol):
    reported: dict[Peer, set[int | None]]

    @property
    def engine(self) -> MessageEngine: ...
