"""The ``cuda_ipc`` transport: GPU to GPU, between ranks on one host."""

from ._transport import CudaIpcTransport

__all__ = ["CudaIpcTransport"]
