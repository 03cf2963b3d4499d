"""Handling or sending a frame may test the sleepers' conditions, which look at the same peer."""

from nexus_trio import Member
from nexus_trio._engine.connection import Profile
from nexus_trio._engine.links.streams import LoopLink
from nexus_trio._engine.peer import Peer
from nexus_trio._engine.waiting import Waiting


def make_peer(link, dispatch):
    return Peer(Profile(Member(0, "host", 1), "", 0, 1), "loop", link, Waiting(), dispatch)


async def test_a_look_at_the_link_while_a_frame_is_handled_neither_repeats_nor_skips_one():
    handled = []

    def dispatch(peer, head, payload):
        handled.append(head)
        peer.has_next(b"some chunk")

    peer = make_peer(LoopLink(), dispatch)
    for head in (b"a", b"b", b"c"):
        peer.post(head)
    while peer.step():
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
                peer.flush()
                sent.append(head)
            return self.room

    peer = make_peer(link := Relaying(), None)
    for head in (b"a", b"b", b"c"):
        peer.post(head)
    link.room = True
    assert peer.flush()
    assert sent == [b"a", b"b", b"c"]


async def test_a_plugins_link_may_give_any_name_to_its_own_attributes():
    class Full(LoopLink):
        queue = holds = "the plugin's own"

        def send(self, head, payload):
            return False

    peer = make_peer(Full(), None)
    peer.post(b"a")
    assert peer.backlog and peer.holds(b"a")
