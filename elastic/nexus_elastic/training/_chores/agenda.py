"""Which chores are due after a round, and their order.

Whether one is due follows from what all ranks share, so all take the same steps of the elastic
world. None admits a joiner, who would not know of those that are left.

They wait for the program's next call. So a checkpoint holds what the program does after `step`, and
that of an epoch what it does after its inner loop.
"""

import enum
from collections.abc import Sequence

from nexus_elastic import ElasticWorld

from .._data.ledger import Spans
from .._data.prefetch import Prefetcher
from .._health import all_skips, check_learning
from .._progress import Progress, RoundReport
from .._reporting.reporter import Reporter
from .._run import Run
from .._skips import Skips
from .._steps import gather
from .datasets import Diagnoser, compare_datasets
from .evaluation import evaluate
from .replicas import Comparer
from .saving import Saver
from .validation import validate


class Stage(enum.Enum):
    """Where the program is."""

    EPOCH_ENDING = enum.auto()  # It has yet to leave its inner loop.
    BETWEEN_EPOCHS = enum.auto()  # It has yet to set its dataset up.
    IN_EPOCH = enum.auto()
    LEAVING = enum.auto()  # It wants no more batches, but the others may.


class Chores:
    def __init__(
        self,
        world: ElasticWorld,
        run: Run,
        training: Prefetcher,
        held_out: Prefetcher | None,
        saver: Saver,
        reporter: Reporter,
    ) -> None:
        self.saver = saver
        self._world = world
        self._run = run
        self._training = training
        self._held_out = held_out
        self._reporter = reporter
        self._comparer = Comparer(world, run)
        self._diagnoser = Diagnoser(world, run, training)
        self._compares = self._saves = self._saves_best = False
        self._skips: list[Skips] = []
        self._unreadable: list[tuple[int, Spans]] = []  # With the member that has reported each.
        is_alone = world.comm.size == 1 or run.has_joined
        self._newcomers = set() if is_alone else {member.id for member in world.comm.members}

    def note_round(self, before: Progress, reports: Sequence[RoundReport]) -> None:
        after = self._run.progress
        is_new_epoch = after.ledger.epoch != before.ledger.epoch
        if not before.stopping:
            self._newcomers |= {r.member for r in reports if before.seat(r.member) is None}
        self._compares |= is_new_epoch or bool(self._newcomers)
        self._saves = any(
            each.wishes.save
            or (after.steps // n > before.steps // n if (n := each.save_every) else is_new_epoch)
            for each in reports
            if each.folder
        )
        self._skips = all_skips(self._run, reports)
        if not (after.stopping or is_new_epoch):
            self._unreadable = [(r.member, r.unreadable) for r in reports if r.unreadable]
        self.saver.note_round(reports)

    @property
    def wants_save(self) -> bool:
        """One that has been put off is asked for again, since a joiner would not know of it."""
        return self._saves or self.saver.is_time

    @property
    def _is_save_due(self) -> bool:
        # While updates are skipped the model may be ruined, and must push out no good checkpoint.
        return self._saves_best or (self._saves and not any(each.bad for each in self._skips))

    def is_due(self, stage: Stage) -> bool:
        if self._run.is_evaluation_due or self._run.is_validation_due:
            return True
        if stage is Stage.EPOCH_ENDING:
            return False
        if self._run.is_over:
            return not self.saver.has_ended
        reads = stage is not Stage.BETWEEN_EPOCHS and bool(self._newcomers or self._unreadable)
        return self._compares or self._is_save_due or reads

    async def do(self, stage: Stage) -> None:
        await self._measure()
        if stage is Stage.EPOCH_ENDING or (stage is Stage.IN_EPOCH and self._run.is_over):
            return
        if self._run.is_over:
            await self._end()
            return
        if self._compares or self._is_save_due:
            await self._comparer.compare()
            self._compares = False
        if self._is_save_due:
            await (self.saver.save_together if self._saves_best else self.saver.save_meanwhile)()
            self._saves = self._saves_best = False
        if stage is Stage.BETWEEN_EPOCHS:
            return
        if self._newcomers:
            prefetcher = self._training if stage is Stage.IN_EPOCH else None
            await compare_datasets(self._world, prefetcher, self._newcomers)
            self._newcomers = set()
        while self._unreadable:
            await self._diagnoser.diagnose(*self._unreadable.pop(0))

    async def _measure(self) -> None:
        run = self._run
        evaluates, validates = run.is_evaluation_due, run.is_validation_due
        if evaluates or validates:
            await self._training.pause()  # The program may switch its dataset's mode.
        if evaluates:
            epoch = run.progress.ledger.epoch - 1
            with self._reporter.activity("evaluate", epoch=epoch) as fields:
                fields["result"] = await evaluate(self._world, run, self.saver)
                run.evaluations[epoch] = fields["result"]
        if validates:
            assert self._held_out is not None
            with self._reporter.activity("validation") as fields:
                fields["metrics"] = await validate(self._world, run, self._held_out)
                run.add_validation(fields["metrics"])
            self._saves_best = run.history.results[-1] in run.history.records()[-1:]

    async def _end(self) -> None:
        if self.saver.has_ended:
            return
        check_learning(self._run, self._skips)  # A validation may have ended it since the round.
        await self._training.pause()
        await self._comparer.compare()
        _, logs = self._reporter.take_notes()
        self._reporter.logged(await gather(self._world, "gather_logs", logs))
        await self.saver.save_together(is_last=True)
