"""What the packages beside the core need, and users do not. Any release may change it."""

from ._arrays.journal import JOURNALS
from ._arrays.subclasses import check_scalar, is_instance
from ._awake import sleep_awake
from ._engine.causes import Cause, cause_of, clip
from ._engine.collectives.persistent import persist
from ._engine.links.streams import StreamLink
from ._engine.persistent import repeat
from ._member import name_member
from ._node import Epoch, Node, open_node
from ._schedule.interpreter import run_schedule
from ._schedule.reduction import Reduction, unify_nans
from ._schedule.steps import NOTHING, SCRATCH, Copy, Recv, Reduce, Region, Schedule, Send, Step
from ._shared import is_shared
from ._site import new_token
from ._startup.results import keep_result, keeps_results, recall_result
from ._ungrouped import leaves_of
from ._unix import UnixSockets

__all__ = [
    "JOURNALS",
    "NOTHING",
    "SCRATCH",
    "Cause",
    "Copy",
    "Epoch",
    "Node",
    "Recv",
    "Reduce",
    "Reduction",
    "Region",
    "Schedule",
    "Send",
    "Step",
    "StreamLink",
    "UnixSockets",
    "cause_of",
    "check_scalar",
    "clip",
    "is_instance",
    "is_shared",
    "keep_result",
    "keeps_results",
    "leaves_of",
    "name_member",
    "new_token",
    "open_node",
    "persist",
    "recall_result",
    "repeat",
    "run_schedule",
    "sleep_awake",
    "unify_nans",
]
