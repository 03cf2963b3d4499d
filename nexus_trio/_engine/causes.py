"""Why something failed, in a form that travels between ranks and becomes an error on each."""

import traceback
from collections.abc import Sequence
from typing import Literal, TypeAlias

import msgspec

from .._errors import (
    CollectiveAborted,
    CollectiveMismatch,
    CollectiveTimeout,
    Evicted,
    NexusError,
    PeerFailed,
    RemoteError,
    summarize,
)
from .._member import Member

CauseKind: TypeAlias = Literal[
    "exited", "unreachable", "stalled", "left", "raised", "mismatch", "aborted", "timeout"
]

# At four bytes a character this still fits a frame, and the socket buffer of a busy peer.
_MAX_TEXT = 12_000


class Cause(msgspec.Struct, frozen=True, array_like=True):
    kind: CauseKind
    members: tuple[int, ...]  # The ids of those at fault.
    text: str
    proven: bool = False  # That the member has ended. A connection that closes does not prove it.

    @property
    def is_fatal(self) -> bool:
        """Whether a member is lost, and not just a call."""
        return self.kind in ("exited", "unreachable", "stalled", "raised")

    @property
    def is_exit(self) -> bool:
        """Whether the member is known to have ended."""
        return self.proven or self.kind == "raised"

    def as_error(self, operation: str, members: Sequence[Member], rank: int) -> NexusError:
        """The error that `operation` raises on rank `rank` of a communicator of `members`."""
        message = f"{operation} failed: {self.text}"
        ranks = [index for index, member in enumerate(members) if member.id in self.members]
        error: NexusError
        if self.kind == "mismatch":
            error = CollectiveMismatch(message)
        elif self.kind == "aborted":
            error = CollectiveAborted(message)
        elif self.kind == "timeout":
            if rank in ranks:
                message += "\nThat is what the others saw. This rank came after they had given up."
            error = CollectiveTimeout(message, missing=ranks)
        elif self.kind == "raised":
            error = RemoteError(message, rank=ranks[0] if ranks else None)
        elif ranks == [rank]:
            error = Evicted(message)
        else:
            lost = [members[index] for index in ranks]
            error = PeerFailed(message, ranks=ranks, members=lost, kind=self.kind)
        error._cause = self
        return error


decode_cause = msgspec.msgpack.Decoder(Cause).decode


def encode_cause(cause: Cause) -> memoryview:
    return memoryview(msgspec.msgpack.encode(cause))


def cause_of(error: BaseException | None) -> Cause | None:
    """The failure elsewhere of which `error` is only the consequence, if there is one."""
    if isinstance(error, BaseExceptionGroup):
        causes = [cause_of(inner) for inner in error.exceptions]
        return causes[0] if all(causes) else None
    cause = error._cause if isinstance(error, NexusError) else None
    return cause if isinstance(cause, Cause) else None


def raised(member: Member, name: str, error: BaseException) -> Cause:
    """The cause for an exception that has left a rank's block."""
    if isinstance(error, SystemExit):  # For which Python shows no traceback either.
        return Cause("raised", (member.id,), f"{name} is exiting, by {clip(summarize(error))}")
    trace = "".join(traceback.format_exception(error)).rstrip()
    return Cause("raised", (member.id,), f"{name} raised an exception:\n\n{clip(trace)}")


def clip(text: str, limit: int = _MAX_TEXT) -> str:
    """Make any text fit to send. Its start and its end say the most."""
    if len(text) > limit:
        text = f"{text[: limit // 2]} [...] {text[-limit // 2 :]}"
    return text.encode(errors="backslashreplace").decode()
