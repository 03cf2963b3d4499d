"""The folder of checkpoints. Several ranks, and several hosts, may use one at the same time."""

import fcntl
import logging
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import attrs

from nexus_trio import ConfigError

from . import file_format

_NAME = re.compile(r"checkpoint-(\d+)\.safetensors")
_PARTIAL = ".partial-"

logger = logging.getLogger("nexus_trio")


@attrs.frozen
class Found:
    """The newest good checkpoint, if there is one, and why any newer ones are refused."""

    path: str | None = None
    samples: int = -1
    state: Any = None
    refusals: list[str] = attrs.Factory(list)


class Checkpoints:
    """Its methods block."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._damaged: set[Path] = set()
        try:
            folder.mkdir(parents=True, exist_ok=True)
            (folder / ".lock").touch()
        except OSError as error:
            raise ConfigError(f"save_path must be a folder that can be written: {error}") from None

    def _list(self) -> list[tuple[int, Path]]:
        """Newest first."""
        matches = ((_NAME.fullmatch(path.name), path) for path in self._folder.iterdir())
        return sorted(((int(match[1]), path) for match, path in matches if match), reverse=True)

    def find(self) -> Found:
        refusals: list[str] = []
        for samples, path in self._list():
            try:
                return Found(str(path), samples, file_format.read(path), refusals)
            except file_format.Damaged as error:
                self._damaged.add(path)
                refusals.append(f"{path} is damaged: {error}")
        return Found(refusals=refusals)

    def save(self, samples: int, state: Any) -> Path | None:
        """Return the path. If it cannot be written, say so and keep the earlier ones."""
        path = self._folder / f"checkpoint-{samples:012}.safetensors"
        try:
            with self._lock():
                if not _is_good(path):  # Or else another rank has been here first.
                    self._write(path, state)
                self._damaged.discard(path)
                older = [each for count, each in self._list() if count < samples]
                spare = next((each for each in older if each not in self._damaged), None)
                for each in older:
                    if each != spare:
                        each.unlink(missing_ok=True)
        except OSError as error:
            logger.error("%s cannot be written, and the earlier ones are kept: %s", path, error)
            return None
        return path

    def _write(self, path: Path, state: Any) -> None:
        # In a folder of its own, since safetensors may make temporary files beside its target.
        with tempfile.TemporaryDirectory(prefix=_PARTIAL, dir=self._folder) as folder:
            file_format.write(partial := Path(folder, "checkpoint"), state)
            shutil.copymode(self._folder / ".lock", partial)  # As the umask has it.
            _sync(partial)
            partial.replace(path)
        _sync(self._folder)

    @contextmanager
    def _lock(self) -> Iterator[None]:
        self._folder.mkdir(parents=True, exist_ok=True)
        with (self._folder / ".lock").open("a") as file:
            with suppress(OSError):  # Some network file systems have no locks.
                fcntl.flock(file, fcntl.LOCK_EX)
                for leftover in self._folder.glob(f"{_PARTIAL}*"):  # Its writer was killed.
                    shutil.rmtree(leftover)
            try:
                yield
            finally:
                with suppress(OSError):  # Closing would not do if the process has forked.
                    fcntl.flock(file, fcntl.LOCK_UN)


def _is_good(path: Path) -> bool:
    try:
        file_format.read(path)
    except file_format.Damaged:
        return False
    return True


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
