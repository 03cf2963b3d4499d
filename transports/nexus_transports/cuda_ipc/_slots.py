"""The slots of one direction of a link, as their owner sees them and as the writer does.

They are one allocation of our own. So only a base address is ever exported, and it does not matter
where the caller's arrays lie in their allocations, or whether those can be exported at all.

Each slot has an interprocess event, which the owner records after queuing its copy out of the slot.
The owner can then give the slot back at once, and the writer uses it when the event has passed.
"""

import os
import secrets
from collections import deque
from contextlib import ExitStack

import msgspec

from nexus_trio.lowlevel import MAX_PAYLOAD

from . import _driver as driver

SLOTS = 16  # As many chunks as a collective call may have under way.

_INSTANCE = secrets.token_hex(16)


class _Handles(msgspec.Struct, frozen=True):
    memory: bytes
    events: list[bytes]
    # A process cannot open its own handles, and does not need to.
    process: str
    local_address: int
    local_events: list[int]


def _this_process() -> str:
    return f"{_INSTANCE} {os.getpid()}"  # Containers may have equal pids, and forks equal tokens.


class Slots:
    """How either side lets go of them."""

    _device: int
    _undo: ExitStack
    _copies: list[int]  # For each slot, the event that follows this side's last copy.

    def is_idle(self) -> bool:
        with driver.using(self._device):
            return all(map(driver.is_done, self._copies))

    def close(self) -> None:
        with driver.using(self._device):
            self._undo.close()


class OwnSlots(Slots):
    """Making and closing them may wait for the GPU."""

    def __init__(self, device: int) -> None:
        self._device = device
        with driver.using(device), ExitStack() as undo:
            self._address = driver.allocate(SLOTS * MAX_PAYLOAD)
            undo.callback(driver.free, self._address)
            self._copies = self._emptied = [
                _held(driver.create_event(interprocess=True), undo) for _ in range(SLOTS)
            ]
            exported = (
                driver.export_memory(self._address),
                [*map(driver.export_event, self._emptied)],
            )
            handles = _Handles(*exported, _this_process(), self._address, self._emptied)
            self.handles = msgspec.msgpack.encode(handles)
            self._undo = undo.pop_all()

    def read(self, slot: int, address: int, size: int, stream: int) -> None:
        if not 0 <= slot < SLOTS:
            raise ValueError(f"there is no slot {slot}")
        with driver.using(self._device):
            driver.copy(address, self._address + slot * MAX_PAYLOAD, size, stream)
            driver.record(self._emptied[slot], stream)


class PeerSlots(Slots):
    """Opening and closing them may wait for the GPU."""

    def __init__(self, encoded: bytes, device: int) -> None:
        try:
            handles = msgspec.msgpack.decode(encoded, type=_Handles)
        except msgspec.DecodeError as error:
            raise OSError(f"the peer's handles cannot be decoded: {error}") from error
        if not len(handles.events) == len(handles.local_events) == SLOTS:
            raise OSError(f"the peer has {len(handles.events)} slots, not {SLOTS}")
        self._device = device
        self._free = deque(range(SLOTS))
        with driver.using(device), ExitStack() as undo:
            if handles.process == _this_process():
                self._address, self._emptied = handles.local_address, handles.local_events
            else:
                self._address = driver.open_memory(handles.memory)
                undo.callback(driver.close_memory, self._address)
                self._emptied = [_held(driver.open_event(each), undo) for each in handles.events]
            self._copies = self._filled = [
                _held(driver.create_event(interprocess=False), undo) for _ in range(SLOTS)
            ]
            self._undo = undo.pop_all()

    def writable(self) -> bool:
        """If a slot is ready, it is brought to the front."""
        with driver.using(self._device):
            for _ in range(len(self._free)):
                slot = self._free[0]
                # After a cancelled send, our own copy into it may still be queued.
                if driver.is_done(self._emptied[slot]) and driver.is_done(self._filled[slot]):
                    return True
                self._free.rotate(-1)
        return False

    def write(self, address: int, size: int, stream: int) -> int:
        slot = self._free[0]
        with driver.using(self._device):
            driver.copy(self._address + slot * MAX_PAYLOAD, address, size, stream)
            driver.record(self._filled[slot], stream)
        return self._free.popleft()

    def release(self, slot: int) -> None:
        if slot in self._free or not 0 <= slot < SLOTS:
            raise ValueError(f"slot {slot} is not in use")
        self._free.append(slot)


def _held(event: int, undo: ExitStack) -> int:
    undo.callback(driver.destroy_event, event)
    return event
