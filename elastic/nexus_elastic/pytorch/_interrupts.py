"""Holds back the signals that end a run while the program is in the middle of an update."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType


class Interrupts:
    def __init__(self) -> None:
        self._handlers: dict[int, Callable[[int, FrameType | None], object]] = {}
        self._held: list[int] | None = None

    @contextmanager
    def installed(self) -> Iterator[None]:
        """In front of the handlers that there are."""
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
                if callable(handler := signal.getsignal(number)):
                    self._handlers[number] = handler
                    signal.signal(number, self._handle)
        try:
            yield
        finally:
            for known, handler in self._handlers.items():
                if signal.getsignal(known) == self._handle:
                    signal.signal(known, handler)

    def hold(self) -> None:
        self._held = []

    def release(self) -> None:
        held, self._held = self._held, None
        for number in held or ():
            self._handlers[number](number, None)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if self._held is None:
            self._handlers[number](number, frame)
        elif number not in self._held:
            self._held.append(number)
        elif number == signal.SIGINT:  # For the second time.
            self.release()
