"""Who writes a checkpoint, and who waits for it."""

import logging
import time
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import Future
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, NamedTuple

import trio

from nexus_elastic import ElasticWorld
from nexus_trio import Communicator

from .._checkpoints.file_format import Stamp
from .._checkpoints.folder import Folder
from .._checkpoints.staging import Staging
from .._digest import digest
from .._errors import TrainingError
from .._progress import RoundReport
from .._reporting.reporter import Reporter
from .._reporting.stopwatch import timestamp
from .._run import Run
from .._steps import wait_for_work
from .._threads import Thread, result_of

logger = logging.getLogger("nexus_trio")


class _Write(NamedTuple):
    began: float
    held_up: float  # Seconds that training has waited for it.
    outcome: Future[tuple[Path | None, str | None, float]]  # The path or the error, and its time.


class Saver:
    """In each folder of each host, the first rank that has it writes."""

    _world: ElasticWorld
    _reporter: Reporter

    def __init__(self, run: Run, folder: Folder | None, thread: Thread) -> None:
        self.folder_name = None if folder is None else str(folder.path)
        self._run = run
        self._folder = folder
        self._thread = thread
        self._staging = Staging()
        self._folders: dict[int, str | None] = {}  # By member.
        self._write: _Write | None = None  # The latest, until it has been reported.
        self._saved_at = trio.current_time()
        self._written: tuple[int, ...] = ()  # The revision that this rank has last saved.
        self._state = b""  # The digest of the program's `state` in that.
        self._amendments = 0  # How often that alone has made a new revision.
        self._frozen: tuple[Stamp, dict[str, Any]] | None = None
        self.has_ended = self._has_had_folder = False

    def begin(self, world: ElasticWorld, reporter: Reporter) -> None:
        self._world, self._reporter = world, reporter
        self._run.is_fit_to_save = True

    def note_round(self, reports: Sequence[RoundReport]) -> None:
        self._folders = {each.member: each.folder for each in reports}
        self._has_had_folder |= any(self._folders.values())
        if self._write is not None and self._write.outcome.done():
            self._report()

    @property
    def is_time(self) -> bool:
        interval = self._run.options.save_interval
        return interval is not None and trio.current_time() - self._saved_at >= interval

    def _falls_to_me(self, comm: Communicator) -> bool:
        places = [(member.host, self._folders.get(member.id)) for member in comm.members]
        return self._folder is not None and places.index(places[comm.rank]) == comm.rank

    async def save_meanwhile(self) -> None:
        """Training goes on once the state has been copied."""
        if self._falls_to_me(self._world.comm):
            await self._begin_write()
        self._saved_at = trio.current_time()

    async def save_together(self, *, is_last: bool = False) -> None:
        """For a checkpoint that no later one would make good. If a writer dies, the next writes."""

        async def write() -> str | None:
            await self._begin_write(is_last=is_last)
            return await self._finish_write()

        outcomes = []
        if any(self._folders.values()):
            outcomes = await wait_for_work(self._world, self._falls_to_me, write)
        self.has_ended = is_last
        if is_last and self._has_had_folder and (not outcomes or any(outcomes)):
            raise _not_saved(next(filter(None, outcomes), "no rank with a save_path is left"))
        self._saved_at = trio.current_time()

    async def save_alone(self) -> None:
        """It waits for no other rank, since they may be gone. Raises `TrainingError`."""
        if self._folder is None or self.has_ended or not self._run.is_fit_to_save:
            return
        if self._written >= self._stamp().revision:
            if self._frozen or self._state == digest(self._run.user_state.read()):
                return
            self._amendments += 1
        if ruined := self._run.ruined():
            raise _not_saved(f"{ruined[0]} has ceased to be finite")
        with trio.CancelScope(shield=True):
            await self._begin_write(unless_newer=True)
            if error := await self._finish_write():
                raise _not_saved(error)
        samples = self._stamp().revision[0]
        logger.warning(
            "this rank ends early. Its %s samples are saved in %s", samples, self.folder_name
        )

    @asynccontextmanager
    async def frozen(self) -> AsyncIterator[None]:
        """While a thread may put other weights in the model, a save takes the run as it was."""
        await self.freeze()
        yield  # After an exception they may still be there.
        self.thaw()

    async def freeze(self) -> None:
        """Until `thaw`, a save takes the run as it is now."""
        if self._folder is not None:
            self._frozen = self._stamp(), await self._copy()

    def thaw(self) -> None:
        self._frozen = None

    @property
    def is_frozen(self) -> bool:
        return self._frozen is not None

    async def _copy(self) -> dict[str, Any]:
        while self._write is not None:  # There is only one copy.
            await self._finish_write()
        state: dict[str, Any] = self._staging.copy(self._run.checkpoint())
        return state

    async def _begin_write(self, *, is_last: bool = False, unless_newer: bool = False) -> None:
        run, began = self._run, timestamp()
        state = self._frozen[1] if self._frozen else await self._copy()
        if names := run.model.newcomers():
            raise TrainingError(
                f"{names[0]} has come into the model's state after the run began, and would not "
                "be saved. Run one batch through the model before it is trained."
            )
        stamp = self._stamp(is_last=is_last)
        outcome = self._thread.submit(self._save, stamp, state, unless_newer)
        self._write = _Write(began, timestamp() - began, outcome)

    def _stamp(self, *, is_last: bool = False) -> Stamp:
        if self._frozen:
            return self._frozen[0]
        run = self._run
        measured = len(run.evaluations) + len(run.history.results)
        ending = is_last + run.progress.is_final
        return Stamp(run.session, (run.progress.ledger.samples, measured, ending, self._amendments))

    def _save(
        self, stamp: Stamp, state: dict[str, Any], unless_newer: bool
    ) -> tuple[Path | None, str | None, float]:
        assert self._folder is not None
        began = time.perf_counter()
        try:
            path = self._folder.save(stamp, state, unless_newer=unless_newer)
        except (OSError, TypeError) as error:
            text = f"{self._folder.path_for(stamp)} cannot be written: {error}"
            logger.error("%s. The earlier checkpoints are kept.", text)
            return None, text, time.perf_counter() - began
        self._written, self._state = stamp.revision, digest(state["state"])
        return path, None, time.perf_counter() - began

    async def _finish_write(self) -> str | None:
        """Return its error."""
        if (write := self._write) is None:
            return None
        _, error, _ = await result_of(write.outcome)
        if self._write is write:
            self._report()
        return error

    def _report(self) -> None:
        assert self._write is not None
        (began, held_up, outcome), self._write = self._write, None
        path, error, seconds = outcome.result()
        self._reporter.outlook.note_checkpoint(began, path, error)
        fields = {"path": path, "held_up": held_up, "writing": seconds}
        self._reporter.done("checkpoint", began, began + held_up + seconds, fields)


def _not_saved(reason: str) -> TrainingError:
    return TrainingError(f"the run is not saved: {reason}")
