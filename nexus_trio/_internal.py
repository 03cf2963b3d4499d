"""What the packages beside the core need, and users do not. Any release may change it."""

from ._arrays.containers import CONTAINERS, Builder, take_apart
from ._arrays.journal import JOURNALS
from ._arrays.subclasses import check_scalar, is_instance
from ._awake import sleep_awake
from ._engine.causes import Cause, cause_of, clip
from ._engine.collectives.persistent import persist
from ._engine.links.streams import StreamLink
from ._engine.persistent import repeat
from ._engine.worlds.group import as_group
from ._fork import on_fork
from ._member import name_member, name_rank
from ._monitor.curves import Curves
from ._monitor.messages import Checkpoint, History, Pace, Training
from ._node import Epoch, Node, open_node
from ._portal import Portal
from ._schedule.interpreter import run_schedule
from ._schedule.reduction import Reduction, unify_nans
from ._schedule.steps import NOTHING, SCRATCH, Copy, Recv, Reduce, Region, Schedule, Send, Step
from ._shared import is_shared, shared_scratch
from ._site import has_crashed, new_token
from ._startup.results import keep_result, keeps_results, recall_result
from ._ungrouped import leaves_of
from ._unix import UnixSockets
from ._witness import ask_for_time_to_save

__all__ = [
    "CONTAINERS",
    "JOURNALS",
    "NOTHING",
    "SCRATCH",
    "Builder",
    "Cause",
    "Checkpoint",
    "Copy",
    "Curves",
    "Epoch",
    "History",
    "Node",
    "Pace",
    "Portal",
    "Recv",
    "Reduce",
    "Reduction",
    "Region",
    "Schedule",
    "Send",
    "Step",
    "StreamLink",
    "Training",
    "UnixSockets",
    "as_group",
    "ask_for_time_to_save",
    "cause_of",
    "check_scalar",
    "clip",
    "has_crashed",
    "is_instance",
    "is_shared",
    "keep_result",
    "keeps_results",
    "leaves_of",
    "name_member",
    "name_rank",
    "new_token",
    "on_fork",
    "open_node",
    "persist",
    "recall_result",
    "repeat",
    "run_schedule",
    "shared_scratch",
    "sleep_awake",
    "take_apart",
    "unify_nans",
]
