"""The ``fabric`` transport, for InfiniBand, RoCE and other networks in the style of RDMA."""

from ._emulated import EmulatedFabric
from ._protocols import Completion, Endpoint, Fabric
from ._transport import FabricTransport

__all__ = ["Completion", "EmulatedFabric", "Endpoint", "Fabric", "FabricTransport"]
