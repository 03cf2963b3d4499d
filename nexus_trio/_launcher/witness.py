"""The launcher as the witness of its ranks' exits. `nexus_trio._witness` shows the conversation."""

import array
import math
import os
import secrets
import socket
import struct
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import closing, suppress

import msgspec
import trio

from .._startup.counter import TaskCounter
from .._witness import MAX_MESSAGE, Enter, Exited, Keep, Notice, Recall, Saves, VotedOut
from .hosts import Hosts
from .shelf import Shelf

_CREDENTIALS = struct.Struct("iII")  # The pid, uid and gid that SO_PEERCRED gives.
_REMEMBERED = 1024
_MAX_NOTICES = MAX_MESSAGE // 10  # A member id takes up to 9 bytes.
_RETRY = 0.1
_CLOSING_TIME = 1.0

_decode = msgspec.msgpack.Decoder(Enter | Notice | VotedOut | Keep | Recall | Saves).decode


class WitnessStand:
    """It calls `end` with the pid of a member here that has been voted out for `grace` seconds.

    It adds to `savers` the pid of each process that asks for time to save.
    """

    _nursery: trio.Nursery

    def __init__(
        self, hosts: Hosts, end: Callable[[int], None], grace: float, savers: set[int]
    ) -> None:
        self.name = f"nexus-trio-launcher-{secrets.token_hex(16)}"
        self._hosts = hosts
        self._end = end
        self._grace = grace
        self._savers = savers
        self._shelf = Shelf()
        self._callers = TaskCounter()
        self._tokens: dict[int, bytes] = {}  # Of the member that each process has last been.
        self._members: set[trio.MemorySendChannel[Exited]] = set()
        self._known: deque[Exited | VotedOut] = deque(maxlen=_REMEMBERED)

    async def serve(self, task_status: trio.TaskStatus[None]) -> None:
        listener = trio.socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with listener, closing(self._shelf):
            await listener.bind(f"\0{self.name}".encode())
            listener.listen(socket.SOMAXCONN)
            task_status.started()
            async with trio.open_nursery() as self._nursery:
                self._nursery.start_soon(self._hosts.hear, self._note)
                while True:
                    try:
                        self._nursery.start_soon(self._attend, (await listener.accept())[0])
                    except OSError:  # It has run out of descriptors, and the caller can wait.
                        await trio.sleep(_RETRY)

    @property
    def has_met_member(self) -> bool:
        return bool(self._tokens)

    async def finish(self) -> None:
        """When all ranks here have ended, see that the other hosts have been told."""
        with trio.move_on_after(_CLOSING_TIME):
            await self._callers.wait_for_none()

    async def _spread(self, news: Exited | VotedOut) -> None:
        if news not in self._known:  # Every member here reports the same verdict.
            self._note(news)
            await self._hosts.spread(news)

    def _note(self, news: Exited | VotedOut) -> None:
        if news in self._known:  # It may come by two ways.
            return
        self._known.append(news)
        if isinstance(news, VotedOut):
            self._nursery.start_soon(self._end_after_grace, news.token)
        else:
            for member in self._members:
                member.send_nowait(news)

    async def _end_after_grace(self, token: bytes) -> None:
        """By then it may have ended by itself, or have come back as a new member."""
        await trio.sleep(self._grace)
        for pid in [pid for pid, latest in self._tokens.items() if latest == token]:
            self._end(pid)

    async def _attend(self, sock: trio.socket.SocketType) -> None:
        with sock, self._callers:
            peer = sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
            pid, user, _ = _CREDENTIALS.unpack(peer)
            if user == os.geteuid():
                async with trio.open_nursery() as nursery:
                    with suppress(msgspec.DecodeError, OSError):
                        await self._listen(sock, pid, nursery)
                    nursery.cancel_scope.cancel()

    async def _listen(self, sock: trio.socket.SocketType, pid: int, nursery: trio.Nursery) -> None:
        token, given_up = b"", set[int]()
        while (received := await _receive(sock))[0]:
            match _decode(received[0]):
                case Enter(token):
                    self._tokens[pid] = token
                    nursery.start_soon(self._inform, sock)
                case Notice(member):
                    given_up.add(member)
                case VotedOut() as verdict:
                    await self._spread(verdict)
                case Saves():
                    self._savers.add(pid)
                case Keep(name):
                    for descriptor in received[1]:
                        self._shelf.put(name, descriptor)
                    await sock.send(b".")
                case Recall(name):
                    files = array.array("i", self._shelf.get(name))
                    await sock.sendmsg([b"."], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, files)])
        if token and len(given_up) <= _MAX_NOTICES:
            await self._spread(Exited(token, frozenset(given_up)))

    async def _inform(self, sock: trio.socket.SocketType) -> None:
        member, exits = trio.open_memory_channel[Exited](math.inf)
        for news in self._known:  # A member may die before another has called.
            if isinstance(news, Exited):
                member.send_nowait(news)
        self._members.add(member)
        try:
            with suppress(OSError):
                async for exit in exits:
                    await sock.send(msgspec.msgpack.encode(exit))
        finally:
            self._members.remove(member)


async def _receive(sock: trio.socket.SocketType) -> tuple[bytes, Sequence[int]]:
    """If a member dies with a message unread, a reset comes first, and then what it had sent."""
    while True:
        with suppress(ConnectionResetError):
            message, rights, *_ = await sock.recvmsg(
                MAX_MESSAGE, socket.CMSG_LEN(4), socket.MSG_CMSG_CLOEXEC
            )
            return message, array.array("i", b"".join(data for *_, data in rights))
