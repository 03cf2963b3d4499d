"""What a member of an elastic world and the launcher on its host tell each other.

A connection between hosts may close while both ends live. The launcher is the member's witness: its
own kernel tells it when the member has ended, and it tells the other hosts. It adds whom the member
had given up, since for those the exit proves nothing. `nexus_elastic._protocol` says why.

    member                      its launcher
      Enter             ->
      Notice            ->      before it acts on a suspicion
      VotedOut          ->      another member is out, and may still be running
                        <-      Exited, for every member on any host

`Keep` and `Recall` each take a connection of their own. `_startup/results.py` explains them.
So does `Saves`.
"""

import os
import socket
from contextlib import suppress
from typing import Protocol

import msgspec
import trio

from ._fork import close_on_fork

VARIABLE = "NEXUS_LAUNCHER_SOCKET"
RESPAWNS = "NEXUS_LAUNCHER_RESPAWNS"
MAX_MESSAGE = 2**17
MAX_KEPT = 2**30  # Bytes of results, in all.


class Enter(msgspec.Struct, frozen=True, tag=True):
    token: bytes  # As in its `RankInfo`. Member ids are unique only within one world.


class Notice(msgspec.Struct, frozen=True, tag=True):
    member: int


class VotedOut(msgspec.Struct, frozen=True, tag=True):
    token: bytes


class Exited(msgspec.Struct, frozen=True, tag=True):
    token: bytes
    given_up: frozenset[int]


class Keep(msgspec.Struct, frozen=True, tag=True):
    """It comes with a file's descriptor."""

    name: str


class Recall(msgspec.Struct, frozen=True, tag=True):
    """The answer is one byte, with that descriptor if the launcher has it."""

    name: str


class Saves(msgspec.Struct, frozen=True, tag=True):
    """This process saves its work when it is told to end, and needs time for that."""


class Witness(Protocol):
    def tell(self, message: Enter | Notice | VotedOut) -> None:
        """Once this has returned, the message arrives even if the process is killed."""

    async def hear(self) -> Exited:
        """If the launcher has gone, this waits for ever."""

    def close(self) -> None:
        """To the launcher, the member has then exited."""


class _Launcher:
    def __init__(self, sock: socket.socket) -> None:
        self._socket = sock
        self.close = sock.close
        close_on_fork(sock)

    def tell(self, message: Enter | Notice | VotedOut) -> None:
        with suppress(OSError):  # A launcher that has gone proves nothing.
            self._socket.send(msgspec.msgpack.encode(message), socket.MSG_NOSIGNAL)

    async def hear(self) -> Exited:
        await trio.lowlevel.wait_readable(self._socket)
        with suppress(OSError):
            if message := self._socket.recv(MAX_MESSAGE):
                return msgspec.msgpack.decode(message, type=Exited)
        return await trio.sleep_forever()


def call_launcher() -> Witness | None:
    with suppress(OSError):  # The variable may have been passed on to another host or container.
        return _Launcher(connect_to_launcher())
    return None


def ask_for_time_to_save() -> None:
    with suppress(OSError), connect_to_launcher() as launcher:
        launcher.send(msgspec.msgpack.encode(Saves()), socket.MSG_NOSIGNAL)


def connect_to_launcher() -> socket.socket:
    if not (name := os.environ.get(VARIABLE)):
        raise ConnectionError("no launcher has started this process")
    sock = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    try:
        sock.connect(f"\0{name}")
    except OSError:
        sock.close()
        raise
    return sock
