"""Registered memory. Registering is slow on a device, so frames are made when first needed, and
then kept."""

import mmap

import attrs

from nexus_trio.lowlevel import MAX_PAYLOAD

from ._protocols import Endpoint

# From 4 KiB up. The last holds a link's largest frame, with its head and the headers.
SIZES = (*(4096 << k for k in range(7)), MAX_PAYLOAD + 4096)


def fitting(size: int) -> int:
    """The smallest frame size that holds so many bytes, or else the largest there is."""
    return next((each for each in SIZES if each >= size), SIZES[-1])


@attrs.frozen
class Frame:
    memory: memoryview
    key: int


class Pool:
    """One endpoint's free frames, by size."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._free: dict[int, list[Frame]] = {size: [] for size in SIZES}

    def take(self, size: int) -> Frame:
        if free := self._free[size]:
            return free.pop()
        memory = memoryview(mmap.mmap(-1, size, access=mmap.ACCESS_COPY))
        return Frame(memory, self._endpoint.register(memory))

    def give_back(self, frame: Frame) -> None:
        self._free[len(frame.memory)].append(frame)
