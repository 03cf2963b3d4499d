"""What the packages beside the core need, and users do not. Any release may change it."""

from ._journal import JOURNALS
from ._site import new_token
from ._subclasses import check_scalar, is_instance

__all__ = ["JOURNALS", "check_scalar", "is_instance", "new_token"]
