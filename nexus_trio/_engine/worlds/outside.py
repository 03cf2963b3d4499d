"""The engine of a client, which is in no world. All its peers are outsiders to it."""

from ..._config.settings import Config
from ..._errors import ProtocolError
from ..causes import Cause
from ..connection import Profile
from ..peer import Peer
from .engine import Engine


class ClientEngine(Engine):
    def __init__(self, config: Config, me: Profile) -> None:
        super().__init__(config, me, aborts=False)

    def _on_leave(self, peer: Peer, head: bytes, payload: memoryview) -> None:
        raise ProtocolError("a client has been taken for a member")

    _on_lost = _on_leave

    def needs(self, peer: Peer) -> bool:
        return False

    def lose(self, peer: Peer, cause: Cause) -> None:
        self.drop(peer, cause)

    def all_have_left(self, witness: Peer) -> None:
        raise AssertionError("a client has no neighbour")
