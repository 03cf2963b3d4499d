"""What the packages beside the core need, and users do not. Any release may change it."""

from ._site import new_token
from ._subclasses import check_scalar

__all__ = ["check_scalar", "new_token"]
