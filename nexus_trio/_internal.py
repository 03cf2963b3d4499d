"""What the packages beside the core need, and users do not. Any release may change it."""

from ._arguments import integer
from ._arrays.containers import Builder, has_parts, take_apart
from ._arrays.dtypes import BYTE, DType, is_numeric, native, parse_dtype, spell_dtype
from ._arrays.host import NotAnArray, read_bytes
from ._arrays.journal import JOURNALS
from ._arrays.registry import (
    REGISTERED,
    CannotBuild,
    attributes_of,
    is_record,
    set_attributes,
    slots_of,
)
from ._arrays.subclasses import check_scalar, is_instance
from ._awake import sleep_awake
from ._engine.causes import Cause, cause_of, clip
from ._engine.collectives.persistent import persist
from ._engine.failure.watchdog import WARN_AFTER
from ._engine.links.streams import StreamLink
from ._engine.messages.mishap import Mishap, decode_mishap
from ._engine.messages.tasks import no_handler
from ._engine.persistent import repeat
from ._engine.worlds.group import as_group
from ._fork import keep_sigterm_from_children, on_fork
from ._member import name_member, name_rank
from ._monitor.curves import Curves
from ._monitor.messages import Checkpoint, History, Load, Pace, Training
from ._node import Epoch, Node, open_node
from ._portal import Portal
from ._remote.caller import check_name, reach
from ._remote.conversation import Callee, CallersEnd, Conversation, converse
from ._remote.dispatcher import Closing, open_dispatcher
from ._remote.server import check_handlers
from ._schedule.interpreter import run_schedule
from ._schedule.reduction import Reduction, unify_nans
from ._schedule.steps import NOTHING, SCRATCH, Copy, Recv, Reduce, Region, Schedule, Send, Step
from ._shared import is_shared, shared_scratch
from ._site import has_crashed, new_token, run_blocking
from ._sockets import address_of_interface
from ._startup.counter import TaskCounter
from ._startup.results import keep_result, keeps_results, recall_result
from ._ungrouped import leaves_of
from ._unix import UnixSockets
from ._witness import ask_for_time_to_save

__all__ = [
    "BYTE",
    "JOURNALS",
    "NOTHING",
    "REGISTERED",
    "SCRATCH",
    "WARN_AFTER",
    "Builder",
    "Callee",
    "CallersEnd",
    "CannotBuild",
    "Cause",
    "Checkpoint",
    "Closing",
    "Conversation",
    "Copy",
    "Curves",
    "DType",
    "Epoch",
    "History",
    "Load",
    "Mishap",
    "Node",
    "NotAnArray",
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
    "TaskCounter",
    "Training",
    "UnixSockets",
    "address_of_interface",
    "as_group",
    "ask_for_time_to_save",
    "attributes_of",
    "cause_of",
    "check_handlers",
    "check_name",
    "check_scalar",
    "clip",
    "converse",
    "decode_mishap",
    "has_crashed",
    "has_parts",
    "integer",
    "is_instance",
    "is_numeric",
    "is_record",
    "is_shared",
    "keep_result",
    "keep_sigterm_from_children",
    "keeps_results",
    "leaves_of",
    "name_member",
    "name_rank",
    "native",
    "new_token",
    "no_handler",
    "on_fork",
    "open_dispatcher",
    "open_node",
    "parse_dtype",
    "persist",
    "reach",
    "read_bytes",
    "recall_result",
    "repeat",
    "run_blocking",
    "run_schedule",
    "set_attributes",
    "shared_scratch",
    "sleep_awake",
    "slots_of",
    "spell_dtype",
    "take_apart",
    "unify_nans",
]
