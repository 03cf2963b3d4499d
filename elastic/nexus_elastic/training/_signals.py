"""The signals on which a run saves itself."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any

import trio

from nexus_trio._internal import ask_for_time_to_save, keep_sigterm_from_children
from nexus_trio.lowlevel import is_simulated


class Signals:
    """SIGTERM and SIGHUP end the run. SIGUSR1 only asks for a checkpoint.

    Ctrl-C needs no handler: the run saves itself on its way out, as for any exception.
    """

    def __init__(self) -> None:
        self.ending: int | None = None  # The first such signal. More only keep the process alive.
        self.has_ended = trio.Event()
        self.is_drained = False  # An operator has ended it, as if by SIGTERM.
        self._wants_drain = False
        self.on_save: Callable[[], None] = lambda: None
        self._former: dict[int, Any] = {}
        self._token = trio.lowlevel.current_trio_token()

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Only the main thread can handle signals."""
        if threading.current_thread() is not threading.main_thread() or is_simulated():
            yield
            return
        ask_for_time_to_save()
        numbers = [signal.SIGTERM, signal.SIGUSR1]
        if signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:  # Under nohup it is to be ignored.
            numbers.append(signal.SIGHUP)
        with keep_sigterm_from_children():
            self._former = {number: signal.signal(number, self._handle) for number in numbers}
            try:
                yield
            finally:
                for number, former in self._former.items():
                    signal.signal(number, signal.SIG_DFL if former is None else former)

    def ask_for_drain(self) -> None:
        self._wants_drain = True

    def heed_drain(self) -> None:
        """Between two batches, where a program in another thread is changing nothing."""
        if self._wants_drain and self.ending is None:
            self.ending, self.is_drained = signal.SIGTERM, True
            self.has_ended.set()

    @trio.lowlevel.enable_ki_protection
    def _handle(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGUSR1:
            self.on_save()
            if callable(former := self._former.get(number)):
                former(number, frame)
        else:
            self.ending = self.ending or number
            with suppress(trio.RunFinishedError):
                self._token.run_sync_soon(self.has_ended.set)
