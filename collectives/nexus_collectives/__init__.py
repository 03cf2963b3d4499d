"""Collective operations over any `nexus_trio.Communicator`.

Every rank of the communicator makes the same calls, in the same order on each tag. No call returns
before all ranks have entered it with matching arguments. A call that fails, by a mismatch, a
refused argument or a cancellation, fails alone: the next one works.
"""

from ._all_reduce import all_reduce
from ._barrier import barrier
from ._broadcast import broadcast

__all__ = ["all_reduce", "barrier", "broadcast"]
