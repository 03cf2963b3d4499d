"""The launcher as the witness of its ranks' exits. `nexus_trio._witness` shows the conversation."""

import math
import os
import secrets
import socket
import struct
from collections import deque
from collections.abc import Callable
from contextlib import suppress

import msgspec
import trio

from .._witness import MAX_MESSAGE, Enter, Exited, Notice, VotedOut
from .hosts import Hosts

_CREDENTIALS = struct.Struct("iII")  # The pid, uid and gid that SO_PEERCRED gives.
_REMEMBERED = 1024
_MAX_NOTICES = MAX_MESSAGE // 10  # A member id takes up to 9 bytes.
_RETRY = 0.1

_decode = msgspec.msgpack.Decoder(Enter | Notice | VotedOut).decode


class WitnessStand:
    """It calls `end` with the pid of a member here that has been voted out for `grace` seconds."""

    _nursery: trio.Nursery

    def __init__(self, hosts: Hosts, end: Callable[[int], None], grace: float) -> None:
        self.name = f"nexus-trio-launcher-{secrets.token_hex(16)}"
        self._hosts = hosts
        self._end = end
        self._grace = grace
        self._tokens: dict[int, bytes] = {}  # Of the member that each process has last been.
        self._members: set[trio.MemorySendChannel[Exited]] = set()
        self._known: deque[Exited | VotedOut] = deque(maxlen=_REMEMBERED)

    async def serve(self, task_status: trio.TaskStatus[None]) -> None:
        with trio.socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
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

    async def _spread(self, news: Exited | VotedOut) -> None:
        if news not in self._known:  # Every member here reports the same verdict.
            self._note(news)
            await self._hosts.spread(news)

    def _note(self, news: Exited | VotedOut) -> None:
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
        with sock:
            peer = sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
            pid, user, _ = _CREDENTIALS.unpack(peer)
            if user == os.geteuid():
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(self._inform, sock)
                    with suppress(msgspec.DecodeError):
                        await self._listen(sock, pid)
                    nursery.cancel_scope.cancel()

    async def _listen(self, sock: trio.socket.SocketType, pid: int) -> None:
        token, given_up = b"", set[int]()
        while encoded := await _receive(sock):
            match _decode(encoded):
                case Enter(token):
                    self._tokens[pid] = token
                case Notice(member):
                    given_up.add(member)
                case VotedOut() as verdict:
                    await self._spread(verdict)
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


async def _receive(sock: trio.socket.SocketType) -> bytes:
    """If a member dies with a message unread, a reset comes first, and then what it had sent."""
    while True:
        with suppress(ConnectionResetError):
            return await sock.recv(MAX_MESSAGE)
