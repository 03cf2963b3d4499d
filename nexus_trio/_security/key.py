"""The cluster key: the configured one, or else the user's own."""

import os
import secrets
import stat
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from .._config.parsers import MIN_KEY_LENGTH
from .._config.settings import Config
from .._errors import ConfigError

_HOST_KEY_PLACES: list[Callable[[], str]] = [lambda: "/dev/shm", tempfile.gettempdir]


def new_key() -> str:
    return secrets.token_urlsafe(32)


def key_path() -> Path:
    """Raises `FileNotFoundError` for a user without a home, as a container's may be."""
    if folder := os.environ.get("XDG_CONFIG_HOME"):
        return Path(folder, "nexus-trio", "key")
    if (home := os.path.expanduser("~")) == "~":
        raise FileNotFoundError("this user has no home directory")
    return Path(home, ".config", "nexus-trio", "key")


def cluster_key(config: Config, *, or_host_key: bool = True) -> str:
    """Where the user's key file cannot be made, `or_host_key` allows one for this host alone."""
    if config.key is not None:
        return config.key
    try:
        path = _made_if_missing(key_path())
    except OSError as error:
        if not or_host_key or (host_path := _host_key_path()) is None:
            raise ConfigError(
                f"there is no key file, and none can be made ({error}). Set NEXUS_TRIO_KEY instead."
            ) from error
        path = host_path
    return _read_key(path)


def _host_key_path() -> Path | None:
    """A key file for a user who cannot write at home, which is the same for a whole host."""
    for folder in _private_folders(_HOST_KEY_PLACES):
        with suppress(OSError):
            return _made_if_missing(folder / "key")
    return None


def runtime_folder() -> Path | None:
    """For files that a restarted process is to find on its host."""
    places = [lambda: os.environ.get("XDG_RUNTIME_DIR", ""), *_HOST_KEY_PLACES]
    return next(_private_folders(places), None)


def _private_folders(places: list[Callable[[], str]]) -> Iterator[Path]:
    """/dev/shm comes before TMPDIR, which launchers may set for each rank. Anyone can make folders
    in these places, so one is used only if it is this user's and closed to all others."""
    user = os.geteuid()
    for place in places:
        with suppress(OSError):
            if not (parent := place()):
                continue
            folder = Path(parent, f"nexus-trio-{user}")
            folder.mkdir(mode=0o700, exist_ok=True)
            found = folder.lstat()
            if stat.S_ISDIR(found.st_mode) and found.st_uid == user and not found.st_mode & 0o077:
                yield folder


def _made_if_missing(path: Path) -> Path:
    if not path.exists():
        with suppress(FileExistsError):
            write_new_key(path)
    return path


def _read_key(path: Path) -> str:
    try:
        mode, key = path.stat().st_mode, path.read_text(encoding="utf-8-sig").strip()
    except (OSError, UnicodeDecodeError) as error:
        raise ConfigError(
            f"the key file {path} cannot be used ({error}). Set NEXUS_TRIO_KEY instead."
        ) from error
    if mode & 0o077:
        raise ConfigError(f"the key file {path} is open to other users. Run: chmod 600 {path}")
    if len(key) < MIN_KEY_LENGTH:
        raise ConfigError(
            f"the key in {path} has fewer than {MIN_KEY_LENGTH} characters. Make a new one with: "
            "nexus-trio keygen --force"
        )
    return key


def write_new_key(path: Path, *, replace: bool = False) -> None:
    """Raises `FileExistsError` unless `replace` is true.

    Of several processes that try this at once, one wins and none sees half a key.
    """
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    except FileExistsError:
        raise NotADirectoryError(f"{path.parent} is not a folder") from None
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, "key")
        draft.touch(mode=0o600)
        draft.write_text(f"{new_key()}\n")
        (os.replace if replace else os.link)(draft, path)
