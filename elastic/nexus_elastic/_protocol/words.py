"""What goes into the machine, and what comes out of it."""

import enum
from typing import TypeAlias

import attrs
import msgspec

from .agreement import Accept, Accepted, Cut, Report
from .proposal import Proposal, Status

# In


class Call(enum.Enum):
    """What the program has called."""

    ENTER = enum.auto()  # Its block is about to begin.
    STEP = enum.auto()
    STEP_WITHOUT_ADMITTING = enum.auto()
    BOUNDARY = enum.auto()
    RECOVER = enum.auto()
    END = enum.auto()  # Its block has ended well.


class Failure(enum.Enum):
    """How an attempt has ended without a result, through no fault of this member's program."""

    INTERRUPTED = enum.auto()  # By the machine, or because a member has failed or left.
    ABORTED = enum.auto()  # Another member has given up one of its collectives.


class Evidence(enum.Enum):
    """Why another process is taken for lost."""

    EXIT = enum.auto()  # It has ended without having given this one up, and that is proved.
    SILENCE = enum.auto()  # A connection to it has closed, broken or fallen silent.
    NOTICE = enum.auto()  # It has given this process up.
    HEARSAY = enum.auto()  # Another member has given it up, and relays nothing to it any more.


class Timer(enum.Enum):
    """What the machine waits for, for a limited time."""

    SENIOR = enum.auto()  # That the senior end of a broken link be heard first.
    PROOF = enum.auto()  # That exits be proved, without which there is no quorum.
    ANSWER = enum.auto()  # That those who were waited for in vain take part.
    UNWINDING = enum.auto()  # That an exception which has ended a call end the block too.
    OTHERS = enum.auto()  # That the other members come to a call, and so take part.
    JOINERS = enum.auto()  # That the world grow to its minimum size.


# Between members


class Hurry(msgspec.Struct, frozen=True, tag=True):
    """Take part now, wherever your program is."""


class Doubt(msgspec.Struct, frozen=True, tag=True):
    """One member has lost its link to another, and hesitates to say more."""

    doubter: int
    member: int


class GiveUp(msgspec.Struct, frozen=True, tag=True):
    """The proofs that we need for a quorum have not come in time."""


Message: TypeAlias = Report[Status, Proposal] | Accept[Proposal] | Accepted | Hurry | Doubt | GiveUp


# Out, to the program's task


class Order(enum.Enum):
    WAIT = enum.auto()  # Until there is another order.
    ADOPT = enum.auto()  # Make the latest epoch the program's.

    # Attempts. In the first two, hand on the state, and end with the vote.
    ATTEMPT = enum.auto()  # Run the step's function, if there is one.
    CALL_THE_ROLL = enum.auto()
    TAKE_STATE = enum.auto()

    # The ends of a call.
    RETURN = enum.auto()
    LEAVE = enum.auto()  # This member has left on request.
    RAISE_ABORTED = enum.auto()  # Another member has abandoned this call.
    RAISE_DEADLOCK = enum.auto()
    RAISE_MEMBER_FAILED = enum.auto()  # And the program has yet to call `recover`.
    RAISE_FATE = enum.auto()


class Fate(enum.Enum):
    """Why a member can never go on."""

    VOTED_OUT = enum.auto()
    BEHIND = enum.auto()  # It has given up a step that the others have committed.
    OUTNUMBERED = enum.auto()
    STATE_LOST = enum.auto()
    TOO_FEW_JOINERS = enum.auto()


# Out, to be done at once and in order


@attrs.frozen
class Post:
    to: tuple[int, ...]
    epoch: int
    message: Message


@attrs.frozen
class Flood:
    """Post it to the members that this one has a link to, since the relays may not work."""

    epoch: int
    message: Message


@attrs.frozen
class Install:
    """Begin this epoch, here and on every process that can be reached. `on_epoch` follows."""

    number: int
    proposal: Proposal


@attrs.frozen
class Interrupt:
    """Cancel the attempt that is running."""


@attrs.frozen
class StandAside:
    """Until the next epoch, fail the other members' calls that wait for this one."""

    has_ended: bool  # Or else it has abandoned a call.


@attrs.frozen
class SetTimer:
    """Call `on_timer` when its time is up. If that timer is running, it starts again."""

    timer: Timer


@attrs.frozen
class Changed:
    """A new epoch has other members than the one before."""

    old: tuple[int, ...]
    new: tuple[int, ...]
    left: frozenset[int]  # Those of the former members that have not failed.
    stuck: frozenset[int]


@attrs.frozen
class Halt:
    """Tell the other members that this one has failed, and talk to them no more."""

    fate: Fate


Action: TypeAlias = (
    Post | Flood | Cut | Install | Interrupt | StandAside | SetTimer | Changed | Halt
)
