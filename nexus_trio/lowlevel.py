"""What the authors of transports and collectives need, and programs do not."""

from ._addresses import join_address, split_address
from ._arrays import (
    Array,
    as_array,
    describe_array,
    dtype_name,
    is_tensor,
    named_dtype,
    read_elements,
    to_tensor,
    write_elements,
)
from ._communicator import Call, PeerStats
from ._engine.framing import Framer
from ._engine.lanes import LaneLink, LaneStream
from ._errors import printable, ungrouped
from ._fork import close_on_fork
from ._node import Epoch, Loss, Node, Observer, open_node
from ._site import is_simulated
from ._sockets import expect_answers
from ._topology import Network
from ._transport import MAX_HEAD, MAX_PAYLOAD, Link, Transport
from ._values import check_value, decode_value, encode_value

__all__ = [
    "MAX_HEAD",
    "MAX_PAYLOAD",
    "Array",
    "Call",
    "Epoch",
    "Framer",
    "LaneLink",
    "LaneStream",
    "Link",
    "Loss",
    "Network",
    "Node",
    "Observer",
    "PeerStats",
    "Transport",
    "as_array",
    "check_value",
    "close_on_fork",
    "decode_value",
    "describe_array",
    "dtype_name",
    "encode_value",
    "expect_answers",
    "is_simulated",
    "is_tensor",
    "join_address",
    "named_dtype",
    "open_node",
    "printable",
    "read_elements",
    "split_address",
    "to_tensor",
    "ungrouped",
    "write_elements",
]
