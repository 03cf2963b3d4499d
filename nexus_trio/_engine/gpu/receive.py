"""Completes a receive where the message or the buffer has GPU arrays.

Such a message is never diverted. It collects in its `MessageBuffer`, each piece in the kind of
memory in which it came, and is copied to its arrays at the end. So a cancellation leaves it as it
was.
"""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from ..._arrays.gpu.array import GpuArray
from ..._arrays.gpu.libraries import empty_on_gpu
from ..._arrays.host import Array, write_elements
from ..._arrays.values import on_host, pair_up
from ..._errors import ProtocolError
from ..._transport import MAX_PAYLOAD
from .channel import bring


class Collected(Protocol):
    """What is needed of the `MessageBuffer` of a complete message."""

    on_gpu: dict[int, GpuArray]

    def allocate(self) -> memoryview: ...

    def value(self, for_gpu: Callable[[str, Array], Any]) -> Any: ...


async def receive_with_gpu(message: Collected, buffer: Any) -> Any:
    """Return the message's value, which is `buffer` if there is one. Copies may still be queued."""
    pairs: list[tuple[Any, Array]] = []

    def allocate(library: str, source: Array) -> Any:
        target = empty_on_gpu(library, source.shape, source.dtype)
        pairs.append((source if target is None else target, source))
        return on_host(library, source) if target is None else target.native

    if buffer is None:
        value = message.value(allocate)
    else:
        value, pairs = buffer, pair_up(buffer, message.value(lambda library, source: source))
    for target, source in pairs:
        await _fill(target, source.reshape(-1), message)
    return value


async def _fill(target: Any, source: Array, message: Collected) -> None:
    """`source` is a view of the message's host memory, which has holes where pieces came by GPU."""
    stream = target._stream if type(target) is GpuArray else None
    offset = source.ctypes.data - np.frombuffer(message.allocate(), np.uint8).ctypes.data
    step = MAX_PAYLOAD // source.itemsize
    for start in range(0, source.size, step):
        values: Any = source[start : start + step]
        if (piece := message.on_gpu.get(offset + start * source.itemsize)) is not None:
            if piece.nbytes != values.nbytes:
                raise ProtocolError("a piece in GPU memory does not fit its array")
            values = (await bring(piece, stream)).view(source.dtype)
        if stream is not None and type(values) is not GpuArray:
            await stream.finish()  # Or pinned memory would pile up behind a long kernel.
        write_elements(target, start, values)
