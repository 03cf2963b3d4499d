"""For tests of transports, and of programs that use nexus-trio."""

import typing as _typing

from ._simulation.process import Crashed
from ._simulation.simulation import Simulation, open_simulation

if _typing.TYPE_CHECKING:
    from ._conformance import TransportTests

__all__ = ["Crashed", "Simulation", "TransportTests", "open_simulation"]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def __getattr__(name: str) -> object:
    if name == "TransportTests":  # It needs pytest, which the rest of this package does not.
        from ._conformance import TransportTests

        globals()[name] = TransportTests
        return TransportTests
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
