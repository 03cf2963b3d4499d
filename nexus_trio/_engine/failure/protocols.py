"""What the lifelines and the watchdog need of their engine. `Engine` describes each method."""

from typing import Protocol

from ..causes import Cause
from ..peer import Peer
from ..protocols import EngineCore


class Membership(EngineCore, Protocol):
    def watched(self) -> list[Peer]: ...

    def needs(self, peer: Peer) -> bool: ...

    def lose(self, peer: Peer, cause: Cause) -> None: ...

    def all_have_left(self, witness: Peer) -> None: ...

    def parted(self, peer: Peer) -> None: ...

    def tick(self) -> None: ...
