"""The ``fabric`` transport, for networks in the style of RDMA. No hardware back end exists yet."""

from ._emulated import EmulatedFabric
from ._protocols import Completion, Endpoint, Fabric
from ._transport import FabricTransport

__all__ = ["Completion", "EmulatedFabric", "Endpoint", "Fabric", "FabricTransport"]
