"""Which file descriptors a piece of code has opened."""

import gc
import os
import socket
import stat
from contextlib import suppress
from typing import Any


class NewDescriptors:
    """Those that are open now, and were not when this was made."""

    def __init__(self) -> None:
        gc.collect()  # Or one that belongs to garbage might be closed, and its number used again.
        self._old = _open_files()

    def numbers(self) -> list[int]:
        return sorted(number for number, _ in _open_files() - self._old)

    def names(self) -> list[str]:
        names = []
        for number in self.numbers():
            try:
                names.append(os.readlink(f"/dev/fd/{number}"))
            except OSError:  # They are links only on Linux.
                names.append(f"descriptor {number}")
        return names

    def sockets(self, *, listening: bool = False) -> list[tuple[socket.AddressFamily, Any]]:
        """The family and the local address of each socket, or of each that awaits connections."""
        found = []
        for number in self.numbers():
            if stat.S_ISSOCK(os.fstat(number).st_mode):
                with socket.socket(fileno=os.dup(number)) as sock:
                    if not listening or sock.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                        found.append((sock.family, sock.getsockname()))
        return found


def _open_files() -> set[tuple[int, int]]:
    files = set()
    for number in map(int, os.listdir("/dev/fd")):
        with suppress(OSError):  # One was the folder's own.
            files.add((number, os.fstat(number).st_ino))
    return files
