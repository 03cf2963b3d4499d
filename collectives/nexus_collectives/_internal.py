"""What `nexus_elastic` needs, and users do not. Any release may change it."""

from ._barrier import vote

__all__ = ["vote"]
