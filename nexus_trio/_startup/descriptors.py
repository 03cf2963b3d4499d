"""The process's supply of file descriptors: raising it, and knowing when it has run out."""

import errno
import os
import resource
from contextlib import ExitStack, suppress

# The hard limit may be a billion, and some programs that a rank starts loop over every number.
_ENOUGH = 65_536

# The last is for descriptors that are on their way to another process, which count too.
_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ETOOMANYREFS)


def raise_limit() -> None:
    """The usual soft limit of 1,024 is there for programs that call `select`. trio does not."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _ENOUGH if hard == resource.RLIM_INFINITY else min(hard, _ENOUGH)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        with suppress(OSError, ValueError):  # A sandbox may forbid it.
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def count_free() -> int:
    """How many more the process can open."""
    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    try:
        used = len(os.listdir("/dev/fd")) - 1  # One was the folder's own.
    except OSError as error:
        used = soft if is_shortage(error) else 0
    return soft - used


def can_open(count: int) -> bool:
    """Whether so many are free. Unlike `count_free`, it is quick however many are open."""
    with ExitStack() as opened:
        try:
            for _ in range(count):
                opened.callback(os.close, os.open(os.devnull, os.O_RDONLY))
        except OSError as error:
            return not is_shortage(error)
    return True


def is_shortage(error: BaseException) -> bool:
    """Whether running out of descriptors is what led to `error`."""
    if isinstance(error, BaseExceptionGroup) and any(map(is_shortage, error.exceptions)):
        return True
    if isinstance(error, OSError) and error.errno in _SHORTAGES:
        return True
    cause = error.__cause__ if error.__suppress_context__ else error.__context__
    return cause is not None and is_shortage(cause)


def describe_shortage(who: str, *, here: bool = True) -> str:
    """`here` is whether `who` is this process, whose limit is known."""
    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    limit = f": it may have {soft} open files" if here else ""
    return (
        f"{who} has run out of file descriptors{limit}. A rank needs 2 for each neighbour, and the "
        "rendezvous 1 for each rank. Raise `ulimit -n`, or choose a sparse NEXUS_TRIO_TOPOLOGY."
    )
