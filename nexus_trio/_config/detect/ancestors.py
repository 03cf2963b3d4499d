"""The processes above this one. Some launchers say more in their titles than in variables."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path


def search_ancestors(pattern: str) -> str | None:
    """The pattern's first group, in the nearest ancestor whose "PID COMMAND" it matches."""
    matches = (re.match(pattern, command) for command in _ancestors())
    return next((match[1] for match in matches if match), None)


def _ancestors() -> Iterator[str]:
    """The pid and the command line of each, from the parent up. Wrappers may come first."""
    pid = os.getppid()
    with suppress(OSError):
        while pid:
            command = os.fsdecode(Path(f"/proc/{pid}/cmdline").read_bytes()).replace("\0", " ")
            yield f"{pid} {command}"
            pid = int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1])
