"""What a back end implements."""

from collections.abc import Sequence
from typing import ClassVar, Protocol, runtime_checkable

import attrs


@attrs.frozen
class Completion:
    """The end of one posted send or receive. Its frame is the poster's again.

    Attributes:
        work_id: As it was posted.
        size: The bytes in the message.
        status: 0, or else the back end's code for what went wrong. A receive that has failed leaves
            anything in its frame.
    """

    LENGTH_ERROR: ClassVar[int] = 1
    """The status at both ends when a message is longer than the receive that it meets."""

    work_id: int
    size: int
    status: int = 0


class Endpoint(Protocol):
    """One end of a connection that delivers whole messages in order, and may lose any of them.

    Each message goes to the oldest receive that the other end has posted. If there is none, the
    send is held until there is. A send completes once its message has left, which says nothing of
    its arrival. Sends complete in the order of their posting, and so do receives.

    Only `wait` blocks. An exception from any method fails the link.
    """

    @property
    def destination(self) -> bytes:
        """What the other end must pass to `connect`: 4 KiB at most."""

    def connect(self, destination: bytes) -> None:
        """Join this end to the other. Both do so before either sends."""

    def register(self, frame: memoryview) -> int:
        """Let the device use page-aligned memory until `close`. Return a key for it."""

    def post_send(self, work_id: int, key: int, size: int) -> None:
        """Send the first `size` bytes of a registered frame."""

    def post_receive(self, work_id: int, key: int) -> None:
        """Offer the whole of a registered frame for one message."""

    def poll(self) -> Sequence[Completion]:
        """Take all the completions that are ready."""

    async def wait(self) -> None:
        """Wait until `poll` has something. It may return too early, but is always a checkpoint.

        It has one caller, but other tasks call `poll` meanwhile.
        """

    def close(self) -> None:
        """Drop the work that is posted, and let go of every frame."""


@runtime_checkable
class Fabric(Protocol):
    """A kind of network. One object serves all the ranks of a process."""

    def open(self, device: str, rank: int | None, peer: int | None) -> Endpoint:
        """Open `rank`'s end of a connection to `peer`, on the named device.

        A rank is None if its `Config` has none, since it is numbered by order of arrival.
        """
