"""What the packages beside the core need, and users do not. Any release may change it."""

from ._arrays.journal import JOURNALS
from ._arrays.subclasses import check_scalar, is_instance
from ._awake import sleep_awake
from ._engine.causes import Cause, cause_of, clip
from ._member import name_member
from ._node import Epoch, Node, open_node
from ._site import new_token
from ._startup.results import keep_result, keeps_results, recall_result
from ._ungrouped import leaves_of
from ._unix import UnixSockets

__all__ = [
    "JOURNALS",
    "Cause",
    "Epoch",
    "Node",
    "UnixSockets",
    "cause_of",
    "check_scalar",
    "clip",
    "is_instance",
    "keep_result",
    "keeps_results",
    "leaves_of",
    "name_member",
    "new_token",
    "open_node",
    "recall_result",
    "sleep_awake",
]
