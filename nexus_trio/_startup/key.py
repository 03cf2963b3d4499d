"""The cluster key: the configured one, or else the user's own."""

import os
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path

from .._config import Config
from .._errors import ConfigError
from .._parsers import MIN_KEY_LENGTH


def new_key() -> str:
    return secrets.token_urlsafe(32)


def key_path() -> Path:
    folder = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    return Path(folder, "nexus-trio", "key")


def cluster_key(config: Config) -> str:
    if config.key is not None:
        return config.key
    path = key_path()
    try:
        if not path.exists():
            with suppress(FileExistsError):
                write_new_key(path)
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
