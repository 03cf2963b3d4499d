"""Opens the runtime's thread for a prepared run, and gives the program its epochs and batches."""

import enum
import operator
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import torch

from nexus_trio import Config, PeerFailed
from nexus_trio._internal import Portal
from nexus_trio.lowlevel import check_value

from .._protocol.proposal import Limits
from ..training import TrainingError, Worker
from ..training._opening import open_training
from ..training._threads import Thread
from ._interception import Interception
from ._iterations import Iterations, Phase
from ._loader import PreparedLoader
from ._parts import Parts
from ._rounds import LoopRounds

T = TypeVar("T")


class Place(enum.Enum):
    """Where the program is, with regard to its two loops."""

    BEFORE = enum.auto()
    PROLOGUE = enum.auto()  # In an epoch, before the inner loop.
    INNER = enum.auto()
    EPILOGUE = enum.auto()
    AFTER = enum.auto()


class Loop:
    """What it opens is closed with `stack`.

    Attributes:
        worker: None in a replacement that has come after the end of its run, and trains nothing.
    """

    iterations: Iterations
    _rounds: LoopRounds

    def __init__(
        self, parts: Parts, stack: ExitStack, limits: Limits, config: Config | None, run: int | None
    ) -> None:
        self.run = parts.run
        self.loader = PreparedLoader(parts.loader, self._batches, parts.steps_per_epoch)
        self.worker: Worker | None = None
        self._parts = parts
        self._stack = stack
        self._place = Place.BEFORE
        self._epoch = 0
        self._open_loops: dict[object, int] = {}  # The backward passes before each inner one.
        self._is_unfit = False  # To be saved, only because its epilogue is under way.
        self._portal = portal = Portal[Worker]("open_run")
        parts.buckets.soon = portal.soon
        reader = Thread("prefetch") if self.run.options.num_workers else _ProgramThread(portal)
        opening = open_training(self.run, reader, LoopRounds, limits, config, run)
        handlers = stack.enter_context(ExitStack())  # They outlast the last save.
        try:
            self.worker = stack.enter_context(portal.holding(opening))
        except PeerFailed as error:
            if not hasattr(error, "_result"):
                raise
        else:
            self._take_part(self.worker, handlers)
        self._is_latecomer = self.run.has_joined  # Until its first batch.

    def _take_part(self, worker: Worker, handlers: ExitStack) -> None:
        assert isinstance(worker._rounds, LoopRounds)
        parts, enter, self._rounds = self._parts, self._stack.enter_context, worker._rounds
        self.iterations = Iterations(self._portal, self.run, parts.optimizer, self._end_if_told)
        if self.run.options.save_path:
            handlers.enter_context(worker._signals.installed())
            handlers.enter_context(self.iterations.interrupts.installed())
        enter(self._leaving())
        interception = Interception(self.iterations, parts.params)
        enter(interception.installed(parts.optimizer, self.run.options.scaler))
        if parts.schedule.scheduler is not None:
            enter(parts.schedule.gated(self._may_schedule))

    @contextmanager
    def _leaving(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.iterations.leave(is_orderly=False)
            raise
        else:
            # In the middle of an iteration, it has more likely caught an error of this rank's own.
            is_break = self.iterations.phase in (Phase.OUTSIDE, Phase.STEPPED)
            self.iterations.leave(is_orderly=True)
            if not (self._rounds.is_terminated or self._rounds.has_failed):
                self._end_epilogue()
                if is_break and not self._rounds.is_over:
                    self.member.request_stop()
        finally:
            self._place = Place.AFTER

    def _end_if_told(self) -> None:
        if self._rounds.is_terminated:
            self._stack.close()  # It saves, leaves the world, and raises `Preempted`.

    @property
    def member(self) -> Worker:
        if self.worker is None:
            raise RuntimeError("this run had ended before this process started")
        return self.worker

    @property
    def updated(self) -> bool:
        return self.worker is not None and self.iterations.updated

    @property
    def is_padding(self) -> bool:
        is_inside = self._place is Place.INNER and self.iterations.phase is not Phase.OUTSIDE
        return is_inside and self._rounds.is_padding

    # The two loops

    def epochs(self, count: int | None) -> Iterator[int]:
        if count is not None and (count := operator.index(count)) < 0:
            raise ValueError(f"the number of epochs must be at least 0, but is {count}")
        if self._place is not Place.BEFORE:
            raise RuntimeError(
                "a run has one loop over run.epochs, inside its block. For several phases, test "
                "the epoch's number, or open another run with another save_path."
            )
        self._parts.check_schedule(count)
        self._place = Place.AFTER if self.worker is None else Place.PROLOGUE
        return self._epochs(count)

    def _epochs(self, count: int | None) -> Iterator[int]:
        if self.worker is None:
            return
        self._portal.call(self._rounds.begin_epochs, count)
        while plan := self._portal.call(self.worker.next_plan):
            self._epoch, self._place, self._open_loops = plan.epoch, Place.PROLOGUE, {}
            self.iterations.undo.begin_prologue(plan.epoch)
            yield plan.epoch
            self.iterations.end()
            if self._place is not Place.EPILOGUE:
                self._check_inner_loop_is_over(is_last=plan.epoch + 1 == count)
            self._end_epilogue()
        self._end_if_told()
        self._portal.call(self.worker.finish)
        self._place = Place.AFTER

    def _check_inner_loop_is_over(self, *, is_last: bool) -> None:
        rounds = self._rounds
        if rounds.epoch != self._epoch or rounds.is_over or rounds.is_stopping:
            return
        if is_last:
            self.member.request_stop()
        else:
            raise TrainingError(
                f"epoch {self._epoch} has samples left, and each must count. Let the loop over the "
                "prepared loader run to its end. To end the run sooner, pass max_steps to "
                "open_run, or call run.request_stop()."
            )

    def _batches(self) -> Iterator[Any] | None:
        """None if the loader is not wanted for training, and so is to be the plain one."""
        is_training = self._place in (Place.PROLOGUE, Place.INNER) and torch.is_grad_enabled()
        if not is_training:
            return None
        passes = self.iterations.backward_passes
        is_nested = any(before < passes for before in self._open_loops.values())
        return None if is_nested else self._inner_loop()

    def _inner_loop(self) -> Iterator[Any]:
        iterations, epoch, me = self.iterations, self._epoch, object()
        # It may be inside another, or else the other has only had a look at the first batch.
        may_be_nested, passes = bool(self._open_loops), iterations.backward_passes
        self._place, self._open_loops[me] = Place.INNER, passes
        try:
            batch = iterations.peeked_batch() or iterations.next_batch()
            while batch is not None:
                self._is_latecomer = False
                yield batch.data
                if (self._place, self._epoch) != (Place.INNER, epoch):  # Another has ended it.
                    return
                if may_be_nested and passes == iterations.backward_passes:
                    iterations.refuse(
                        "a second loop over the prepared loader would use up the samples of the "
                        "first. If it does not train, put it under torch.no_grad()."
                    )
                batch = iterations.next_batch()
        finally:
            self._open_loops.pop(me, None)
        self._place, self._is_latecomer = Place.EPILOGUE, False
        if self._rounds.epoch > epoch and not self._rounds.saver.is_frozen:
            self._is_unfit, self.run.is_fit_to_save = True, False

    def _end_epilogue(self) -> None:
        self._rounds.saver.thaw()
        if self._is_unfit:
            self._is_unfit, self.run.is_fit_to_save = False, True

    def _may_schedule(self) -> bool:
        """A step for each epoch must not be made twice for one, after a stop or by a joiner."""
        ledger = self.run.progress.ledger
        if self.iterations.phase is not Phase.OUTSIDE:
            return self.iterations.may_schedule()
        if self._place is Place.BEFORE:
            return not (ledger.samples or self._is_latecomer)
        if self._place is Place.PROLOGUE:
            return not self.iterations.undo.is_repeating
        return self._place is Place.AFTER or ledger.epoch > self._epoch

    def gather(self, value: Any) -> list[Any]:
        if self._place not in (Place.EPILOGUE, Place.AFTER):
            raise RuntimeError(
                "run.gather belongs after an epoch's inner loop, where all ranks pass, joiners too"
            )
        check_value(value)
        if self.worker is None:
            return [value]
        self._end_if_told()
        return self._portal.call(self._rounds.gather, "run.gather", value)


class _ProgramThread(Thread):
    """Without workers, a `DataLoader` reads in its caller's thread. A dataset may count on that."""

    def __init__(self, portal: Portal[Worker]) -> None:
        super().__init__("program", wanted=False)
        self._portal = portal

    def submit(self, fn: Callable[..., T], *args: Any) -> Future[T]:
        future = Future[T]()

        def errand() -> None:
            try:
                future.set_result(fn(*args))
            except Exception as error:
                future.set_exception(error)

        self._portal.hand_to_owner(errand)
        return future
