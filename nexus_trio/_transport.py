"""The links that a transport may provide, their limits, and its traits."""

from typing import Protocol

import attrs

MAX_HEAD = 2048
"""The most bytes in a frame's head."""

MAX_PAYLOAD = 512 * 1024
"""The most bytes in a frame's payload, and so in one chunk of a collective."""


@attrs.frozen(kw_only=True)
class Traits:
    """What the core may assume about a transport.

    Attributes:
        same_host: It only connects ranks on one host.
        encrypted: It encrypts by itself.
        lifeline: The peer's kernel keeps its streams alive and closes them, so an idle stream
            tells a busy process from a dead one.
        device: It moves GPU memory and nothing else, beside another transport's link.
    """

    same_host: bool = False
    encrypted: bool = False
    lifeline: bool = False
    device: bool = False


class Link(Protocol):
    """Carries frames to one peer and back, whole and in order. A frame is a head and a payload.

    Only the two ``wait_`` methods block, so any task can move frames without a task switch, and a
    cancellation cannot cut a frame in two. Each ``wait_`` method has one caller, which is cancelled
    only when the link closes. They may return too early, but are always checkpoints.

    After the peer has closed the link and its last frame has been released, `peek` or
    `wait_readable` raises `EOFError`. Any other exception means that the link is broken.
    """

    @property
    def polled(self) -> bool:
        """Whether frames move while the event loop stands still, so that polling is of use."""

    @property
    def backlog(self) -> bool:
        """Whether this process must still do something for a sent frame to reach the peer."""

    def send(self, head: bytes, payload: memoryview) -> bool:
        """Take the whole frame, or none of it and return False. Keeps no hold on `payload`.

        A payload is a flat view of bytes. One for several peers is given to each of their links as
        the same object, and the same object always holds the same bytes. So links may share one
        copy of it.
        """

    def writable(self) -> bool:
        """Work off the backlog as far as possible. Return whether `send` would take any frame."""

    async def wait_writable(self) -> None:
        """Wait until the backlog has shrunk or there is room."""

    def peek(self) -> tuple[bytes, memoryview] | None:
        """Return the next frame, if it is here. Its payload is lent until `release`."""

    def release(self) -> None:
        """Go on to the frame after the one that `peek` returned."""

    async def wait_readable(self) -> None:
        """Wait until `peek` may have a frame, even one that another task's `peek` has read in."""


class DeviceLink(Protocol):
    """Numbered slots of `MAX_PAYLOAD` bytes in the GPU memory of each end, which the other fills.

    The core says in its own frames which slots are full. An address is a ``CUdeviceptr``, a stream
    a ``CUstream`` and a device an ordinal. No method blocks on the GPU, and until `export` or
    `attach` is called none touches it. Each of those two is called once at most, and raises
    `OSError` if it cannot be done. Nothing but `release` is called once the link is closing.
    """

    async def export(self, device: int) -> bytes:
        """Make this end's slots, and return what the peer needs to `attach` to them."""

    def read(self, slot: int, address: int, size: int, stream: int) -> None:
        """Queue a copy out of one of this end's slots. The peer will then `release` it."""

    async def attach(self, handles: bytes, device: int) -> None:
        """Make the peer's slots writable from `device`."""

    def writable(self) -> bool:
        """Whether one of the peer's slots is released, and the copies that use it are over."""

    def write(self, address: int, size: int, stream: int) -> int:
        """Queue a copy into the slot that `writable` has just found, and return its number."""

    def release(self, slot: int) -> None:
        """The peer has called `read` on a slot, or will never hear of it."""
