"""Collective operations over any `nexus_trio.Communicator`.

Every rank of the communicator makes the same calls, in the same order on each tag. No call returns
before all ranks have entered it with matching arguments. A call that fails, by a mismatch, a
refused argument or a cancellation, fails alone: the next one works.
"""

from ._all_reduce import all_reduce
from ._barrier import barrier
from ._broadcast import broadcast
from ._compressed import all_reduce_compressed
from ._compressors import Compressor, Quantize8, RandomK, TopK
from ._gather import all_gather, gather
from ._many import all_reduce_many
from ._reduce import reduce, reduce_scatter
from ._scan import exclusive_scan, scan
from ._scatter import all_to_all, scatter
from ._start import Handle, start
from ._values import all_gather_values, broadcast_value, split

__all__ = [
    "Compressor",
    "Handle",
    "Quantize8",
    "RandomK",
    "TopK",
    "all_gather",
    "all_gather_values",
    "all_reduce",
    "all_reduce_compressed",
    "all_reduce_many",
    "all_to_all",
    "barrier",
    "broadcast",
    "broadcast_value",
    "exclusive_scan",
    "gather",
    "reduce",
    "reduce_scatter",
    "scan",
    "scatter",
    "split",
    "start",
]
