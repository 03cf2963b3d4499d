"""The libraries that the adapter runs on. Each is imported only when a connection needs it."""

import functools
import importlib.metadata
import importlib.util
from typing import TYPE_CHECKING, TypeAlias

if TYPE_CHECKING:
    import aioquic.quic.configuration
    import qh3.quic.configuration

    from ._machine import Machine

Configuration: TypeAlias = (
    "aioquic.quic.configuration.QuicConfiguration | qh3.quic.configuration.QuicConfiguration"
)

LIBRARIES = ("qh3", "aioquic")  # The faster is first.

# The last of version 1, whose private parts the adapter overrides. Version 2 has moved them into
# compiled code, where a stream's window cannot be held back for a slow reader.
QH3_VERSION = "1.9.4"


@functools.cache
def obstacle(library: str) -> str | None:
    """Why the adapter cannot run on it, if it cannot."""
    if importlib.util.find_spec(library) is None:
        problem = f"{library} is not installed"
    elif library == "qh3" and (version := importlib.metadata.version(library)) != QH3_VERSION:
        problem = f"the adapter needs qh3 {QH3_VERSION}, not {version}"
    else:
        return None
    return problem + (": install nexus-trio[fast-quic]" if library == "qh3" else "")


def machine_on(library: str) -> "type[Machine]":
    if library == "qh3":
        from ._qh3 import Qh3Machine

        return Qh3Machine
    from ._aioquic import AioquicMachine

    return AioquicMachine


def machine_for(configuration: Configuration) -> "type[Machine]":
    """The machine on the library that `configuration` comes from."""
    for kind in type(configuration).__mro__:
        library = kind.__module__.partition(".")[0]
        if library in LIBRARIES and kind.__name__ == "QuicConfiguration":
            if problem := obstacle(library):
                raise ImportError(problem)
            return machine_on(library)
    raise TypeError(f"expected aioquic's or qh3's QuicConfiguration, not {configuration!r:.100}")
