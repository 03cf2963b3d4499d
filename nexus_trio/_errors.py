"""The errors that users catch, and one that they never see."""

from collections.abc import Iterable

from ._member import Member
from ._printable import printable


class NexusError(Exception):
    """The base of all of nexus-trio's errors. A wrong argument is a `TypeError` or `ValueError`."""

    # The engine's `Cause`, if the error is this rank's view of something that went wrong elsewhere.
    _cause: object = None

    def __init__(self, *args: object) -> None:
        # Messages quote peers.
        super().__init__(*(printable(each) if isinstance(each, str) else each for each in args))


class ConfigError(NexusError):
    """A setting is wrong, or disagrees with another rank's."""


class AuthError(NexusError):
    """The other end does not hold the cluster key, or speaks another version of the protocol."""


class TransportUnavailable(NexusError):
    """A transport cannot run here, or no transport connects two ranks."""


class PeerFailed(NexusError):
    """A rank that this one needs is gone.

    `kind` is ``"exited"``, ``"unreachable"`` or ``"stalled"``; or ``"left"``, if the rank is alive
    but has left its `open_world` block; or ``"late"``, if a joiner's job has gone on to a later
    run. `ranks` are numbered as in the communicator that was used, and `members` are their
    `Member`s.
    """

    def __init__(
        self,
        message: str,
        *,
        ranks: Iterable[int] = (),
        members: Iterable[Member] = (),
        kind: str = "exited",
    ) -> None:
        super().__init__(message)
        self.ranks = tuple(ranks)
        self.members = tuple(members)
        self.kind = kind


class RemoteError(NexusError):
    """Rank `rank` has raised an exception, or has not taken a remote call.

    Attributes:
        kind: ``"raised"``, and the text holds the traceback. For a remote call also ``"unknown"``,
            if there is no such handler, or ``"closing"``, if the server is ending or has ended.
        exception_type: The name of the class that a handler has raised, such as ``"KeyError"``.
        exception_args: That exception's ``args``. One that cannot be sent is given by its ``repr``.
    """

    def __init__(
        self,
        message: str,
        *,
        rank: int | None = None,
        kind: str = "raised",
        exception_type: str | None = None,
        exception_args: Iterable[object] = (),
    ) -> None:
        super().__init__(message)
        self.rank = rank
        self.kind = kind
        self.exception_type = exception_type
        self.exception_args = tuple(exception_args)


class CollectiveMismatch(NexusError):
    """Two ranks made different calls where they had to make the same. The text shows both."""


class CollectiveAborted(NexusError):
    """Another rank gave up this call: it was cancelled there, or its arguments were refused."""


class CollectiveTimeout(NexusError):
    """A collective, or start-up, made no progress in time. The ranks in `missing` never came."""

    def __init__(self, message: str, *, missing: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.missing = tuple(missing)


class QuorumLost(NexusError):
    """Too few members remain for the world to go on."""


class Evicted(NexusError):
    """The other ranks have given this one up."""


# Tracebacks should show the names that users import.
for _error in (NexusError, *NexusError.__subclasses__()):
    _error.__module__ = "nexus_trio"


class ProtocolError(Exception):
    """A peer sent bytes that make no sense. That is never the caller's fault: the peer fails."""

    def __init__(self, message: str) -> None:
        super().__init__(printable(message))  # Tracebacks show it, as the cause of other errors.


def summarize(error: BaseException) -> str:
    """An exception in one phrase, for use inside another message."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return printable(f"{type(error).__name__}: {error}") if str(error) else type(error).__name__
