"""Keeps a forked child out of its parent's world.

A child inherits every socket. If it kept them, peers would not see its parent die, and if it used
them it would corrupt its parent's traffic. A fork concerns the whole process, so this is the one
place with process-wide state.
"""

import os
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn, TypeVar
from weakref import WeakKeyDictionary

import trio

T = TypeVar("T")

_actions: WeakKeyDictionary[Any, Callable[[Any], None]] = WeakKeyDictionary()
_programs_handlers: list[Any] = []  # Of SIGTERM, where ours have taken their place.
_forking = threading.local()


def on_fork(target: T, action: Callable[[T], None]) -> None:
    """Call ``action(target)`` in every forked child, for as long as `target` lives."""
    _actions[target] = action


def close_on_fork(resource: object) -> None:
    """Have forked children close a socket, or the socket under a trio stream or listener.

    The core does this for the streams and listeners that a transport gives it.
    """
    if isinstance(resource, socket.socket | trio.socket.SocketType):
        on_fork(resource, _close)
        return
    for name in ("socket", "transport_stream", "transport_listener", "receive_stream"):
        if (inner := getattr(resource, name, None)) is not None:
            close_on_fork(inner)


@contextmanager
def keep_sigterm_from_children() -> Iterator[None]:
    """Around a handler of ours. A child that kept it could not be ended with ``terminate``."""
    _programs_handlers.append(signal.getsignal(signal.SIGTERM) or signal.SIG_DFL)
    try:
        yield
    finally:
        del _programs_handlers[-1:]


def end_child(error: BaseException | None) -> NoReturn:
    """End a forked child that is leaving its parent's block, as the interpreter would have.

    Unwinding any further would run the child's copy of the event loop, which shares its epoll
    instance with the parent and would steal the parent's events.
    """
    code = error.code if isinstance(error, SystemExit) else int(error is not None)
    if not isinstance(code, int | None):
        print(code, file=sys.stderr)
        code = 1
    elif error is not None and not isinstance(error, SystemExit):
        traceback.print_exception(error)
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()
    os._exit(code or 0)


def _close(sock: socket.socket | trio.socket.SocketType) -> None:
    # trio's own close would change the epoll instance that parent and child share.
    if (descriptor := sock.detach()) >= 0:
        os.close(descriptor)


def _hold_sigterm() -> None:
    """Python forgets a signal that reaches a child before it has run any code."""
    held = {signal.SIGTERM} if _programs_handlers else set()
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, held)


def _release_sigterm() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _begin_child() -> None:
    if _programs_handlers:
        signal.signal(signal.SIGTERM, _programs_handlers[0])
        _programs_handlers.clear()
    _release_sigterm()
    for target, action in list(_actions.items()):
        action(target)
    _actions.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_hold_sigterm, after_in_parent=_release_sigterm, after_in_child=_begin_child
    )
