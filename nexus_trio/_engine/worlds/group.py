"""The engine's `Communicator`: an ordered list of peers, and a context that keeps it apart."""

import functools
from collections.abc import Sequence
from typing import Any

import trio

from ..._arguments import integer
from ..._communicator import Envelope, PeerStats, Received
from ..._errors import NexusError
from ..._member import Member
from ..._topology import Graph, Network, subgraph
from .. import contexts
from ..causes import Cause, raised
from ..collectives.call import CollectiveCall
from ..failure import lifeline
from ..messages.exchange import Exchange
from ..messages.persistent import persist_message
from ..peer import Peer
from ..persistent import Requests, repeat
from .engine import Engine

_TAGS = range(-(2**63), 2**63)


class Group:
    """See `Communicator` for what the methods promise."""

    def __init__(
        self,
        engine: Engine,
        peers: Sequence[Peer],
        context: int = 0,
        *,
        graph: Graph | None = None,
    ) -> None:
        self.engine = engine
        self.peers = tuple(peers)
        self.context = context
        self.timeout = engine.config.timeout  # For a call without progress.
        self.others = tuple(peer for peer in peers if peer is not engine.me)
        self.rank = self.peers.index(engine.me)
        self.size = len(self.peers)
        self.members = tuple(peer.member for peer in peers)
        self.local_rank = sum(peer.machine == engine.me.machine for peer in peers[: self.rank])
        self.ranks = {peer: rank for rank, peer in enumerate(peers)}
        self.ports = tuple(peer.driver.port for peer in peers)
        self.persistent_requests = Requests(self, engine.waiting, engine.activity)
        self._graph = graph  # Who has a link to whom. None if everyone has.
        self._twins: dict[int, Group] = {}
        self.is_discarded = False  # Closed by itself, and not just with the engine.
        self.is_retired = False  # Discarded because its epoch is over.
        # The failures that `recv_any` has raised, in that order, each with the tags that heard it.
        self.reported: dict[Peer, set[int | None]] = {}

    def __repr__(self) -> str:
        return f"<nexus_trio communicator: rank {self.rank} of {self.size}>"

    @property
    def failed_ranks(self) -> tuple[int, ...]:
        return tuple(rank for rank, peer in enumerate(self.peers) if peer.failed)

    # Messages

    @trio.lowlevel.enable_ki_protection
    async def send(self, value: Any, dest: int, *, tag: int = 0) -> None:
        if repeated := repeat(self, value, None, tag, "send", dest):
            await repeated
            return
        await Exchange(self, _tag(tag), peer := self._peer(dest, "dest")).run(value)
        persist_message(self, value, tag, "send", dest, peer)

    async def recv(self, source: int, *, tag: int | None = 0) -> Any:
        sources = (self._peer(source, "source"),)
        return (await Exchange(self, _tag_or_any(tag), None, sources).run())[1]

    async def recv_any(self, *, tag: int | None = 0) -> tuple[int, Any]:
        source, _, value = await self.recv_message(tag=tag)
        return source, value

    async def recv_message(self, source: int | None = None, *, tag: int | None = None) -> Received:
        message, value = await Exchange(self, _tag_or_any(tag), None, self._sources(source)).run()
        assert message is not None
        return Received(self.ranks[message.peer], message.key[1], value)

    async def probe(
        self, source: int | None = None, *, tag: int | None = None, wait: bool = True
    ) -> Envelope | None:
        exchange = Exchange(self, _tag_or_any(tag), None, self._sources(source))
        if (message := await exchange.probe(wait=wait)) is None:
            return None
        return Envelope(self.ranks[message.peer], message.key[1], message.buffer.data_size)

    @trio.lowlevel.enable_ki_protection
    async def recv_into(self, buffer: Any, source: int, *, tag: int | None = 0) -> None:
        if repeated := repeat(self, buffer, None, tag, "recv_into", source):
            await repeated
            return
        if buffer is None:
            raise TypeError("buffer must be an array or a list of arrays, not None")
        tag, peer = _tag_or_any(tag), self._peer(source, "source")
        await Exchange(self, tag, None, (peer,)).run(None, buffer)
        if tag is not None:
            persist_message(self, buffer, tag, "recv_into", source, peer)

    async def sendrecv(
        self, value: Any, dest: int | None, source: int | None, *, tag: int = 0, out: Any = None
    ) -> Any:
        to = None if dest is None else self._peer(dest, "dest")
        sources = () if source is None else (self._peer(source, "source"),)
        return (await Exchange(self, _tag(tag), to, sources).run(value, out))[1]

    # Collectives

    def open_call(self, tag: int, *, queued: bool = False) -> CollectiveCall:
        if self.closed:
            self.check_open()
        return CollectiveCall(self, _tag(tag), queued=queued)

    # Groups

    def subgroup(self, ranks: Sequence[int], *, name: str = "") -> "Group":
        self.check_open()
        if not isinstance(name, str):
            raise TypeError(f"name must be a str, not {type(name).__name__}")
        if isinstance(ranks, set | frozenset):
            raise TypeError("the order of a subgroup's ranks matters: pass a list, not a set")
        ranks = list(ranks)
        peers = [self._peer(rank, "a subgroup's rank") for rank in ranks]
        if len(set(peers)) < len(peers):
            raise ValueError(f"a rank can be in a subgroup only once, but got {ranks}")
        if self.engine.me not in peers:
            raise ValueError(
                f"only its members make a subgroup, and rank {self.rank} is not in {ranks}"
            )
        # A subclass of str, such as an enum's member, is equal to its text but has another repr.
        identity = [each.member.id for each in peers], str.__str__(name)
        context = contexts.child_context(self.context, identity)
        group = self.engine.groups.get(context)
        if not isinstance(group, Group):
            graph = self._graph and subgraph(self._graph, [self.ranks[peer] for peer in peers])
            group = self.engine.groups[context] = Group(self.engine, peers, context, graph=graph)
        return group

    def close(self) -> None:
        if not self.closed:
            engine = self.engine
            while engine.me.driver.step():  # What this rank has sent to itself is discarded too.
                engine.me.driver.flush()
            engine.me.driver.notify()
            self.discard()
            engine.inbox.close_context(self.context, self.others)
            engine.calls.tags.close_context(self.context, self.others)

    def desert(self, error: BaseException | None) -> None:
        """Fail the others' next collective on tag 0, as if this rank had left, or had raised."""
        me, calls = self.engine.me, self.engine.calls
        cause = lifeline.left(me) if error is None else raised(me.member, me.name, error)
        calls.close(calls.open((self.context, 0), self.others, False), cause)

    def retire(self) -> None:
        self.is_retired = True
        self.discard()

    def discard(self) -> None:
        """End its calls. Its messages and its tags are left to the caller."""
        self.is_discarded = True
        self.persistent_requests.clear()
        me = self.engine.me
        self.engine.groups.pop(self.context, None)
        text = f"{me.name} closed the communicator during the call"
        self.engine.calls.fail_context(self.context, Cause("aborted", (me.member.id,), text))
        self.engine.waiting.notify(self)

    def stats(self) -> dict[int, PeerStats]:
        return {
            rank: PeerStats(
                peer.driver.transport,
                peer.driver.port.bytes_sent,
                peer.driver.port.bytes_received,
                peer.gpu_channel.bytes_sent if peer.gpu_channel else 0,
                peer.gpu_channel.bytes_received if peer.gpu_channel else 0,
            )
            for rank, peer in enumerate(self.peers)
            if rank != self.rank
        }

    # For the engine

    @property
    def closed(self) -> bool:
        return self.is_discarded or self.engine.lifecycle.closed

    def check_open(self) -> None:
        self.engine.lifecycle.check_open()
        if self.is_discarded:
            raise trio.ClosedResourceError("this communicator has been closed")

    def error(self, cause: Cause, operation: str) -> NexusError:
        return cause.as_error(f"{operation} on {self.engine.me.name}", self.members, self.rank)

    @functools.cached_property
    def network(self) -> Network:
        machines: dict[str, int] = {}
        hosts = tuple(machines.setdefault(peer.machine, len(machines)) for peer in self.peers)
        shares_memory = len(machines) == 1 and all(peer.offers_shm for peer in self.peers)
        return _shared_network(hosts, self._graph, shares_memory)

    def twin(self, context: int) -> "Group":
        """The same ranks in a context that the engine reserves."""
        if context not in self._twins:
            self._twins[context] = Group(self.engine, self.peers, context)
        return self._twins[context]

    def find(self, target: int | Member) -> Peer:
        if not isinstance(target, Member):
            return self._peer(target, "target")
        if target in self.members:
            return self.peers[self.members.index(target)]
        if (
            self.is_retired
            and (peer := self.engine.peers.by_id.get(target.id))
            and peer.member == target
        ):
            return peer  # It has joined since.
        raise ValueError(f"{target} is not a member of this communicator")

    def _sources(self, source: int | None) -> tuple[Peer, ...]:
        return self.peers if source is None else (self._peer(source, "source"),)

    def _peer(self, rank: int, what: str) -> Peer:
        if type(rank) is not int:
            rank = integer(rank, what)
        if not 0 <= rank < self.size:
            raise ValueError(f"{what} must be from 0 to {self.size - 1}, but is {rank}")
        return self.peers[rank]


# Plans are cached by the identity of their network. Equal ones are one object, so that
# communicators which come and go share their plans.
_shared_network = functools.lru_cache(maxsize=64)(Network)


def as_group(comm: object) -> Group:
    """For remote calls, which belong to no epoch and so outlast the communicator of one."""
    if not isinstance(comm, Group):
        raise TypeError(f"expected a communicator from open_world, not {type(comm).__name__}")
    (comm.engine.lifecycle if comm.is_retired else comm).check_open()
    return comm


def _tag_or_any(tag: int | None) -> int | None:
    return None if tag is None else _tag(tag)


def _tag(tag: int) -> int:
    if type(tag) is not int:
        tag = integer(tag, "tag")
    if tag not in _TAGS:
        raise ValueError(f"a tag must fit in 64 bits, and {tag} does not")
    return tag
