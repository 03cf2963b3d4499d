"""What the authors of transports and collectives need, and programs do not."""

from ._addresses import join_address, split_address
from ._arrays.dtypes import dtype_name, named_dtype
from ._arrays.gpu.array import GpuArray, footprint
from ._arrays.gpu.libraries import empty_on_gpu, note_producers
from ._arrays.host import (
    Array,
    as_array,
    describe_array,
    is_tensor,
    read_elements,
    to_tensor,
    write_elements,
)
from ._arrays.values import check_value, decode_value, encode_value, stage_value
from ._communicator import Call, Envelope, PeerStats, Received
from ._config.plugin import Transport
from ._engine.links.framing import Framer
from ._engine.links.lanes import LaneLink, LaneStream
from ._fork import close_on_fork
from ._printable import printable
from ._site import is_simulated
from ._sockets import expect_answers
from ._topology import Network
from ._transport import MAX_HEAD, MAX_PAYLOAD, DeviceLink, Link
from ._ungrouped import ungrouped

__all__ = [
    "MAX_HEAD",
    "MAX_PAYLOAD",
    "Array",
    "Call",
    "DeviceLink",
    "Envelope",
    "Framer",
    "GpuArray",
    "LaneLink",
    "LaneStream",
    "Link",
    "Network",
    "PeerStats",
    "Received",
    "Transport",
    "as_array",
    "check_value",
    "close_on_fork",
    "decode_value",
    "describe_array",
    "dtype_name",
    "empty_on_gpu",
    "encode_value",
    "expect_answers",
    "footprint",
    "is_simulated",
    "is_tensor",
    "join_address",
    "named_dtype",
    "note_producers",
    "printable",
    "read_elements",
    "split_address",
    "stage_value",
    "to_tensor",
    "ungrouped",
    "write_elements",
]
