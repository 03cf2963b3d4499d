"""The cluster key: the configured one, or else the user's own."""

import os
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path

from .._config import MIN_KEY_LENGTH, Config
from .._errors import ConfigError


def new_key() -> str:
    return secrets.token_urlsafe(32)


def cluster_key(config: Config) -> str:
    if config.key is not None:
        return config.key
    folder = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    path = Path(folder, "nexus-trio", "key")
    try:
        if not path.exists():
            _create(path)
        mode, key = path.stat().st_mode, path.read_text(encoding="utf-8-sig").strip()
    except (OSError, UnicodeDecodeError) as error:
        raise ConfigError(
            f"the key file {path} cannot be used ({error}). Set NEXUS_TRIO_KEY instead."
        ) from error
    if mode & 0o077:
        raise ConfigError(f"the key file {path} is open to other users. Run: chmod 600 {path}")
    if len(key) < MIN_KEY_LENGTH:
        raise ConfigError(
            f"the key in {path} has fewer than {MIN_KEY_LENGTH} characters. Delete the file to "
            "have a new one made."
        )
    return key


def _create(path: Path) -> None:
    """Of several ranks that try this at once, one wins and none sees half a key."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:  # Its mode is 0600.
        print(new_key(), file=draft, flush=True)
        with suppress(FileExistsError):
            os.link(draft.name, path)
