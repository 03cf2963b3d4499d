"""The socket on which both ends of a link sleep. `_rings.c` rings it, by sending a byte."""

import socket

import trio


class Bell:
    """A link's reader waits on it for data, and its writer for room.

    trio lets only one task wait on a socket. So if both wait, the first watches the socket and
    wakes the second. A ring does not say whom it is for: each looks at the memory again.

    Attributes:
        peer_closed: Whether a wait has found that the peer has closed its end.
    """

    def __init__(self, sock: socket.socket) -> None:
        self.peer_closed = False
        self._socket = sock
        self._watched = False
        self._second = trio.lowlevel.ParkingLot()

    async def wait(self) -> None:
        if self._watched:
            await self._second.park()
            return
        self._watched = True
        try:
            await trio.lowlevel.wait_readable(self._socket)
            self.peer_closed = not self._socket.recv(4096)
        except BlockingIOError:
            pass
        except ConnectionResetError:
            self.peer_closed = True
        finally:
            self._watched = False
            if self._second:
                self._second.unpark()
