"""The folder of checkpoints. Several ranks, and several hosts, may use one at the same time."""

import errno
import fcntl
import itertools
import os
import re
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import attrs

from nexus_trio import ConfigError

from . import file_format
from .claim import Claim, check_free, clear_up
from .file_format import Damaged, Stamp
from .migration import migrate

_NAME = re.compile(r"checkpoint-(\d+)\.safetensors")
_PARTIAL = ".partial-"


@attrs.frozen
class Found:
    """The newest good checkpoint, if there is one, and the newer ones that are `damaged`."""

    path: Path | None = None
    state: Any = None
    damaged: dict[Path, str] = attrs.Factory(dict)  # With a sentence on each.


def list_checkpoints(folder: Path) -> dict[int, Path]:
    """By their samples, newest first."""
    matches = ((_NAME.fullmatch(path.name), path) for path in folder.iterdir())
    return dict(sorted(((int(match[1]), path) for match, path in matches if match), reverse=True))


def find_newest(folder: Path, wanted: Callable[[str], bool] = lambda name: True) -> Found:
    damaged: dict[Path, str] = {}
    for path in list_checkpoints(folder).values():
        try:
            return Found(path, migrate(file_format.read(path, wanted)), damaged)
        except Damaged as error:
            damaged[path] = f"{path} is damaged: {error}"
    return Found(damaged=damaged)


class Folder:
    """Its methods block."""

    def __init__(self, path: Path, keep: int | None) -> None:
        self.path = path
        self._keep = keep
        self._claim: Claim | None = None
        self._sessions: set[str] = set()  # This run's, and those that have been here before it.
        self._good: Path | None = None  # An earlier run's file that has been read.
        self._damaged: set[Path] = set()
        try:
            path.mkdir(parents=True, exist_ok=True)
            (path / ".lock").open("a").close()
        except OSError as error:
            raise ConfigError(f"save_path must be a folder that can be written: {error}") from None

    def claim(self, session: str) -> None:
        """Raises `ConfigError` if another run is using it."""
        try:
            for tries in itertools.count(1):
                with suppress(BlockingIOError), self._lock(waits=False):
                    self._claim = Claim(self.path, session)
                    stamps = map(file_format.read_stamp, list_checkpoints(self.path).values())
                    self._sessions = {session, *(each.session for each in stamps if each)}
                    return
                time.sleep(0.01)
                if tries % 100 == 0:  # It is a write, which may be another run's and never end.
                    check_free(self.path, session)
        except OSError as error:
            raise ConfigError(f"save_path must be a folder that can be written: {error}") from None

    def release(self) -> None:
        if self._claim is not None:
            self._claim.close()
            with suppress(OSError), self._lock(waits=False):  # Or else a rank of this run holds it.
                clear_up(self.path)

    def find(self) -> Found:
        found = find_newest(self.path)
        self._good, self._damaged = found.path, set(found.damaged)
        return found

    def path_for(self, stamp: Stamp) -> Path:
        return self.path / f"checkpoint-{stamp.revision[0]:012}.safetensors"

    def save(self, stamp: Stamp, state: dict[str, Any], *, unless_newer: bool) -> Path:
        """Raises `OSError` or `TypeError`, and then has changed nothing."""
        path = self.path_for(stamp)
        self.path.mkdir(parents=True, exist_ok=True)
        with self._lock():
            for other in list(list_checkpoints(self.path).values())[:2]:
                if (found := file_format.read_stamp(other)) is None or other in self._damaged:
                    continue
                if found.session not in self._sessions:  # Where there are no locks, this is all.
                    raise OSError(f"another run is using this folder, and has written {other.name}")
                is_sure = found.session == stamp.session or other == self._good
                if is_sure and found.revision >= stamp.revision and (unless_newer or other == path):
                    return other  # Another rank has been here first.
            self._write(path, state, stamp)
            self._damaged.discard(path)
            with suppress(OSError):
                self._prune(stamp.revision[0], state["records"])
        return path

    def _write(self, path: Path, state: Any, stamp: Stamp) -> None:
        # In a folder of its own, since safetensors may make temporary files beside its target.
        folder = Path(tempfile.mkdtemp(prefix=_PARTIAL, dir=self.path))
        try:
            file_format.write(partial := folder / "checkpoint", state, stamp)
            with suppress(OSError):  # Buckets and shares refuse it.
                shutil.copymode(self.path / ".lock", partial)  # As the umask has it.
            _sync(partial)
            file_format.read(partial, lambda name: False)
            partial.replace(path)
        except Damaged as error:
            raise OSError(f"it does not read back as it was written: {error}") from None
        finally:
            shutil.rmtree(folder, ignore_errors=True)
        _sync(self.path)

    def _prune(self, samples: int, records: list[int]) -> None:
        """The best one stays: or if that was never written here, the best before it."""
        older = {n: path for n, path in list_checkpoints(self.path).items() if n <= samples}
        good = [n for n, path in older.items() if path not in self._damaged]
        kept = {*good[: self._keep], max(set(good).intersection(records), default=samples)}
        for number in older.keys() - kept:
            older[number].unlink(missing_ok=True)

    @contextmanager
    def _lock(self, *, waits: bool = True) -> Iterator[None]:
        with (self.path / ".lock").open("a") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | (0 if waits else fcntl.LOCK_NB))
            except BlockingIOError:
                raise
            except OSError:
                pass  # Some network file systems have no locks.
            else:
                for leftover in self.path.glob(f"{_PARTIAL}*"):  # Its writer was killed.
                    shutil.rmtree(leftover, ignore_errors=True)
            try:
                yield
            finally:
                with suppress(OSError):  # Closing would not do if the process has forked.
                    fcntl.flock(file, fcntl.LOCK_UN)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):  # It cannot, here.
            raise
    finally:
        os.close(descriptor)
