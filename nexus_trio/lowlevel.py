"""What the authors of transports and collectives need, and programs do not."""

from ._addresses import join_address, split_address
from ._arrays import Array, as_array, describe_array, read_elements, write_elements
from ._communicator import Call, PeerStats
from ._engine.framing import Framer
from ._fork import close_on_fork
from ._transport import MAX_HEAD, MAX_PAYLOAD, Link, Transport

__all__ = [
    "MAX_HEAD",
    "MAX_PAYLOAD",
    "Array",
    "Call",
    "Framer",
    "Link",
    "PeerStats",
    "Transport",
    "as_array",
    "close_on_fork",
    "describe_array",
    "join_address",
    "read_elements",
    "split_address",
    "write_elements",
]
