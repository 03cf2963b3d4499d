"""Handling or sending a frame may test the sleepers' conditions, which look at the same peer."""

from nexus_trio import Member
from nexus_trio._engine.connection import Profile
from nexus_trio._engine.links.streams import LoopLink
from nexus_trio._engine.peer import Peer
from nexus_trio._engine.waiting import Waiting


def make_peer(link, dispatch=lambda peer, head, payload: None):
    return Peer(Profile(Member(0, "host", 1), "", 0, 1), "loop", link, Waiting(), dispatch)


async def test_a_look_at_the_link_while_a_frame_is_handled_neither_repeats_nor_skips_one():
    handled = []

    def dispatch(peer, head, payload):
        handled.append(head)
        peer.driver.has_next(b"some chunk")

    peer = make_peer(LoopLink(), dispatch)
    for head in (b"a", b"b", b"c"):
        peer.driver.post(head)
    while peer.driver.step():
        pass
    assert handled == [b"a", b"b", b"c"]


async def test_a_flush_within_a_flush_neither_repeats_nor_reorders_frames():
    sent = []

    class Relaying(LoopLink):
        room = False

        def writable(self):
            return self.room

        def send(self, head, payload):
            if self.room:
                peer.driver.flush()
                sent.append(head)
            return self.room

    peer = make_peer(link := Relaying())
    for head in (b"a", b"b", b"c"):
        peer.driver.post(head)
    link.room = True
    assert peer.driver.flush()
    assert sent == [b"a", b"b", b"c"]


async def test_a_plugins_link_may_give_any_name_to_its_own_attributes():
    class Full(LoopLink):
        queue = holds = "the plugin's own"

        def send(self, head, payload):
            return False

    peer = make_peer(Full())
    peer.driver.post(b"a")
    assert peer.driver.backlog and peer.driver.holds(b"a")
