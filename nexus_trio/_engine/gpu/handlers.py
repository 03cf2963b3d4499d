"""Handles the frames that belong to a GPU channel."""

from collections.abc import Callable
from typing import TypeVar

from ..._arrays.gpu.array import GpuArray
from ..._errors import ProtocolError
from ..frames import Kind
from .channel import GpuChannel, GpuPeer

P = TypeVar("P", bound=GpuPeer)


def gpu_handlers(
    on_chunk: Callable[[P, bytes, GpuArray], None], on_body: Callable[[P, bytes, GpuArray], None]
) -> dict[int, Callable[[P, bytes, memoryview], None]]:
    """`on_chunk` and `on_body` get the CHUNK and BODY frames whose payload came in a slot."""

    def on_placed(peer: P, head: bytes, payload: memoryview) -> None:
        head, piece = _channel_to(peer).unload(head)
        if head[0] == Kind.CHUNK:
            on_chunk(peer, head, piece)
        elif head[0] == Kind.BODY:
            on_body(peer, head, piece)
        else:
            raise ProtocolError("a frame that has no data has come with a piece in GPU memory")

    return {
        Kind.SLOTS: lambda peer, head, payload: _channel_to(peer).on_slots(payload),
        Kind.PLACED: on_placed,
        Kind.FREED: lambda peer, head, payload: _channel_to(peer).on_freed(head),
    }


def _channel_to(peer: GpuPeer) -> GpuChannel:
    if peer.gpu_channel is None:
        raise ProtocolError("a frame is meant for a device link, and there is none")
    return peer.gpu_channel
