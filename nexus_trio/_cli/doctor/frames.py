"""Uses a link as the engine does. The self-test and `TransportTests` share this."""

from collections.abc import Iterable
from contextlib import suppress

from ..._transport import MAX_PAYLOAD, Link

Frame = tuple[bytes, memoryview]


def numbered(number: int, size: int = MAX_PAYLOAD) -> Frame:
    return b"head", memoryview(number.to_bytes(4) * (size // 4))


async def send(link: Link, frames: Iterable[Frame]) -> None:
    """Send as the engine's writer does, and leave no backlog."""
    for frame in frames:
        while not link.send(*frame):
            await link.wait_writable()
            link.writable()
    link.writable()
    while link.backlog:
        await link.wait_writable()
        link.writable()


async def next_frame(link: Link) -> Frame:
    while (frame := link.peek()) is None:
        await link.wait_readable()
    return frame


async def attend(link: Link) -> None:
    """Be the reader of an end that gets no frames. The engine has one, and a link may need it."""
    with suppress(EOFError):
        await next_frame(link)
        raise AssertionError("a frame came that nobody sent")
