"""The ``shm`` transport: rings in shared memory between ranks on one host."""

from ._transport import ShmTransport

__all__ = ["ShmTransport"]
