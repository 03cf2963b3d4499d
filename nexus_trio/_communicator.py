"""The interfaces that programs and collectives are written against."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, NamedTuple, Protocol

import attrs

from ._arrays.host import Array
from ._member import Member
from ._topology import Network


@attrs.frozen
class PeerStats:
    """The traffic with one peer, over all communicators. Frame heads are not counted.

    Attributes:
        transport: Its name, or ``"relay"`` for a peer that is not a neighbour. What is relayed also
            counts for the neighbours that carry it.
        bytes_sent: To that peer.
        bytes_received: From that peer.
        device_bytes_sent: The part of `bytes_sent` that went from GPU to GPU without passing
            through host memory.
        device_bytes_received: The same part of `bytes_received`.
    """

    transport: str
    bytes_sent: int
    bytes_received: int
    device_bytes_sent: int = 0
    device_bytes_received: int = 0


class Received(NamedTuple):
    """A message's `value`, with its `source` rank and its `tag`."""

    source: int
    tag: int
    value: Any


class Envelope(NamedTuple):
    """The `source` and `tag` of a message that waits. `nbytes` counts its arrays or its bytes."""

    source: int
    tag: int
    nbytes: int


class Call(Protocol):
    """This rank's end of one collective call. It moves chunks: flat, contiguous arrays of at most
    `MAX_PAYLOAD` bytes, which arrive in the order in which their rank sent them.

    An algorithm may count on two chunks to each rank being under way without blocking it. In
    return it lets no rank finish before that rank has heard, directly or not, from all the others.
    That is what makes a mismatch anywhere an error everywhere.
    """

    @property
    def rank(self) -> int:
        """As `Communicator.rank`."""

    @property
    def size(self) -> int:
        """As `Communicator.size`."""

    @property
    def number(self) -> int:
        """The count of earlier calls on this communicator and tag.

        A communicator that has used more than 64 tags keeps it for tag 0 alone, and for the others
        this raises `NexusError`.
        """

    @property
    def network(self) -> Network:
        """The same object for every call on a communicator, so that plans can be cached by it."""

    async def begin(self, signature: str) -> None:
        """Say what this call is, in words on which all ranks must agree. It comes first."""

    async def send(self, chunk: Array, *dests: int) -> None:
        """Send a chunk to each of `dests`. The caller may change it as soon as this returns."""

    async def recv(self, source: int, like: Array) -> Array:
        """Receive a chunk with the dtype and length of `like`, and on its GPU if it has one.

        The result is lent: read it before the next use of this call, and do not write to it.
        """

    async def recv_each(self, sources: Sequence[int], likes: Sequence[Array]) -> list[Array]:
        """As `recv`, for one chunk from each of several different ranks, all lent at once."""


class Communicator(Protocol):
    """An ordered group of ranks that exchange messages and make collective calls.

    A message is an array, bytes, or plain data: None, numbers, str, dates, paths, registered types
    and containers of these. Messages from one sender arrive in order. A receive takes the first
    that has its tag, and with ``tag=None`` the first of all.
    """

    @property
    def rank(self) -> int:
        """This rank's place in `members`."""

    @property
    def size(self) -> int:
        """The number of ranks."""

    @property
    def local_rank(self) -> int:
        """This rank's place among the members on its host."""

    @property
    def members(self) -> Sequence[Member]:
        """The members, by rank."""

    @property
    def failed_ranks(self) -> tuple[int, ...]:
        """The ranks that are known here to have died or raised. One that has left is not one."""

    async def send(self, value: Any, dest: int, *, tag: int = 0) -> None:
        """Send a message. Waits for its receive only if it does not fit the peer's `max_unread`.

        If the peer is not reading, the rest of a message that fits stays in this process, and moves
        on only while its event loop runs. If this raises `trio.Cancelled`, nothing is delivered.
        """

    async def recv(self, source: int, *, tag: int | None = 0) -> Any:
        """Receive the next message from `source`. If this is cancelled, no message is lost."""

    async def recv_any(self, *, tag: int | None = 0) -> tuple[int, Any]:
        """Receive the next message from any rank, and return that rank and the message.

        It raises `PeerFailed` or `RemoteError` once for each rank that fails, after that rank's
        last message with this tag. If receives with several tags are waiting, one of each does.
        """

    async def recv_message(self, source: int | None = None, *, tag: int | None = None) -> Received:
        """Receive from any rank and with any tag, unless one is given, and say which it was.

        Without a `source` it reports failed ranks as `recv_any` does.
        """

    async def probe(
        self, source: int | None = None, *, tag: int | None = None, wait: bool = True
    ) -> Envelope | None:
        """Look at the oldest message that `recv_message` could take, and leave it there.

        If there is none, this waits, or without `wait` returns None. It raises as that receive
        would. Another task may take the message, and a sender may still cancel one that is large.
        """

    async def recv_into(self, buffer: Any, source: int, *, tag: int | None = 0) -> None:
        """Receive an array, or a list of arrays, straight into `buffer`.

        A message of another shape or dtype raises `ValueError`, and stays to be received. If this
        is cancelled no message is lost, but the contents of `buffer` are undefined.
        """

    async def sendrecv(
        self, value: Any, dest: int | None, source: int | None, *, tag: int = 0, out: Any = None
    ) -> Any:
        """Send and receive at once, so that ranks in a ring cannot deadlock.

        None stands for no neighbour; without a `source` the result is None. With `out`, the message
        is received as by `recv_into`, and `out` is returned. If this is cancelled no incoming
        message is lost, but the outgoing one may have been delivered.
        """

    def subgroup(self, ranks: Sequence[int], *, name: str = "") -> "Communicator":
        """The communicator of `ranks`, in that order. Only they call this, and it sends nothing.

        Equal arguments give the same communicator. It shares its parent's links, not its messages.
        """

    def close(self) -> None:
        """Discard this communicator's messages. Using it then raises `trio.ClosedResourceError`."""

    def stats(self) -> Mapping[int, PeerStats]:
        """The traffic with each of the other ranks."""

    def open_call(self, tag: int, *, queued: bool = False) -> AbstractAsyncContextManager[Call]:
        """Take the next number on `tag`, for the authors of collectives.

        Enter the result at once; that raises `trio.BusyResourceError` while another such call is
        open. A `queued` call may be entered later. Entering waits for the earlier calls on the tag.

        An exception that leaves the block makes the call fail on the other ranks too, so arguments
        are checked inside it.
        """
