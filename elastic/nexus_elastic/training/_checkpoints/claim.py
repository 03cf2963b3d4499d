"""Keeps a second run out of a folder for as long as any rank of the first one lives.

Each rank holds a shared lock on the file ``.run-<session>``. The kernel lifts it when the process
ends, however that comes. So a file of another session that can be locked outright is left over.
"""

import fcntl
import os
import socket
from contextlib import suppress
from pathlib import Path

from nexus_trio import ConfigError
from nexus_trio._internal import on_fork

_PREFIX = ".run-"


def check_free(folder: Path, session: str) -> None:
    for other in folder.glob(f"{_PREFIX}*"):
        if other.name != f"{_PREFIX}{session}" and _is_held(other):
            raise ConfigError(
                f"another run is using {folder}, on {other.read_text(errors='replace'):.200}. "
                "Give each run its own save_path, or wait until that one has ended."
            )


def clear_up(folder: Path) -> None:
    """Remove the files that nobody holds. The caller holds the folder's lock."""
    for path in folder.glob(f"{_PREFIX}*"):
        if not _is_held(path):
            with suppress(OSError):
                path.unlink()


class Claim:
    """The caller holds the folder's lock while it makes one."""

    def __init__(self, folder: Path, session: str) -> None:
        check_free(folder, session)
        clear_up(folder)
        self._file = (folder / f"{_PREFIX}{session}").open("a+")
        on_fork(self._file, type(self._file).close)  # A loader's worker may outlive its rank.
        with suppress(OSError):  # Some network file systems have no locks.
            fcntl.flock(self._file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        if not self._file.tell():
            with suppress(OSError):  # If the disk is full, the first checkpoint will say so.
                os.write(self._file.fileno(), f"{socket.gethostname()}, pid {os.getpid()}".encode())

    def close(self) -> None:
        self._file.close()


def _is_held(path: Path) -> bool:
    try:
        with path.open("r+") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:  # Any other means that it is gone, or that there are no locks here.
        return isinstance(error, BlockingIOError)
    return False
