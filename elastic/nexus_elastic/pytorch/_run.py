"""`open_run`, and the `Run` through which a program's own loop takes part in training."""

import os
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import ExitStack, contextmanager
from typing import Any

from nexus_trio import Config

from .._world import make_limits
from ..training import Update, Validation, ValidationResult
from ..training._options import Options, PathLike
from ..training._policy import Steady
from ._loop import Loop
from ._parts import Parts


@contextmanager
def open_run(
    *,
    global_batch: int | None = None,
    max_steps: int | None = None,
    min_size: int = 1,
    max_size: int | None = None,
    config: Config | None = None,
    run: int | None = None,
    max_unreadable: int = 0,
    max_skips: int = 10,
    state: MutableMapping[Any, Any] | None = None,
    on_update: Callable[["Run", Update], object] | None = None,
    validation: Validation | None = None,
    bf16_wire: bool = False,
    save_path: PathLike | None = None,
    save_every: int | None = None,
    save_interval: float | None = 900.0,
    keep: int | None = 2,
    progress: bool | None = None,
    metrics_path: PathLike | None = None,
    timeline_path: PathLike | None = None,
) -> Iterator["Run"]:
    """Found a training run, resume it from a checkpoint, or join it if it is under way.

    A ``break`` between two iterations that ends the block stops the run on all ranks. A rank that
    ends the block early in any other way leaves the run, and the others take over its samples. With
    a `save_path` either saves first. After SIGTERM the block raises `Preempted`.

    Args:
        global_batch: The samples in every update but an epoch's last. By default it is the sum of
            the founders' batch sizes, and stays so whoever dies or joins.
        max_steps, min_size, max_size, config, run, max_unreadable, max_skips, state, validation,
            bf16_wire, save_path, save_every, save_interval, keep, progress, metrics_path,
            timeline_path: As in `open_worker`.
        on_update: ``on_update(run, update)`` runs after every update, in the runtime's thread.
    """
    given = dict(locals())
    for name in ("global_batch", "min_size", "max_size", "config", "run"):
        del given[name]
    options = Options(**given, **_FROM_THE_LOADER, policy=Steady(global_batch))
    limits = make_limits(min_size, max_size)
    with ExitStack() as stack:
        yield Run(options, config, lambda parts: Loop(parts, stack, limits, config, run))


# `prepare` fills in those that apply.
_FROM_THE_LOADER: dict[str, Any] = {
    **dict.fromkeys(["epochs", "order", "collate_fn", "transform", "evaluate"]),
    **dict.fromkeys(["scaler", "scheduler", "max_grad_norm"]),
    **dict.fromkeys(["seed", "drop_last", "prefetch", "num_workers"], 0),
    **dict.fromkeys(["batch_size", "augment"], 1),
}


class Run:
    """One rank's part in a training run. Its loop belongs in the thread that calls `prepare`."""

    def __init__(
        self, options: Options, config: Config | None, open_loop: Callable[[Parts], Loop]
    ) -> None:
        self._options = options
        self._config = config
        self._open_loop = open_loop
        self._opened: Loop | None = None

    @property
    def _loop(self) -> Loop:
        if self._opened is None:
            raise RuntimeError("call run.prepare(model, optimizer, loader) first")
        return self._opened

    def prepare(self, *objects: Any) -> tuple[Any, ...]:
        """Meet the other ranks, and return `objects` in their order.

        They are a module, its optimizer and a `DataLoader`, and if there are any, a scheduler and a
        `GradScaler`. Afterwards they hold the state of rank 0, of the checkpoint, or of the running
        job. Only the loader is replaced by another object.

        In place of a scheduler, a function may make one from the number of updates in an epoch.
        """
        if self._opened is not None:
            raise RuntimeError("a run has one call of prepare: pass all its objects to that")
        self._opened = loop = self._open_loop(parts := Parts(objects, self._options, self))
        return parts.prepared(loop.loader)

    def epochs(self, count: int | None = None) -> Iterator[int]:
        """The numbers of the epochs that are left of `count`, from the one that the group is in.

        Without a `count` they go on until `max_steps`, or a stop.
        """
        return self._loop.epochs(count)

    @property
    def updated(self) -> bool:
        """After ``backward``: whether this iteration makes an update, and does not just add to one.

        It is true once for each update, on every rank.
        """
        return self._loop.updated

    @property
    def is_padding(self) -> bool:
        """Whether this iteration's batch counts for nothing.

        A rank that has no samples in an update is given some of another's, to pass through it.
        """
        return self._loop.is_padding

    @property
    def rank(self) -> int:
        """It changes when a rank below it is lost. Before `prepare` it is the launcher's."""
        if self._opened is not None and self._opened.worker is not None:
            return self._opened.worker.comm.rank
        return self._launchers_place()[0]

    @property
    def size(self) -> int:
        """The number of ranks. Before `prepare` it is the launcher's."""
        if self._opened is not None and self._opened.worker is not None:
            return self._opened.worker.comm.size
        return self._launchers_place()[1]

    def _launchers_place(self) -> tuple[int, int]:
        """A joiner has no rank in its settings, but our launcher gives it torchrun's variables."""
        config = self._config or Config()
        if config.rank is not None:
            return config.rank, config.size or 1
        return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", config.size or 1))

    @property
    def global_batch(self) -> int:
        """The samples in every update but an epoch's last."""
        return self._loop.run.progress.unit

    @property
    def steps(self) -> int:
        """The updates before this iteration's, over all epochs. It is the same on all ranks."""
        return self._loop.run.progress.steps

    @property
    def last_update(self) -> Update | None:
        """The one before this iteration's, with the group's loss."""
        return None if self._loop.worker is None else self._loop.worker.last_update

    @property
    def validations(self) -> tuple[ValidationResult, ...]:
        """All so far, those from before a resume too."""
        return tuple(self._loop.run.history.results)

    @property
    def address(self) -> str:
        """What a joiner can take for its `Config.rendezvous`, while this rank lives."""
        return self._loop.member.address

    def weigh(self, weight: float) -> None:
        """Before ``backward``: say what the loss is a mean over, if not the batch's samples."""
        self._loop.iterations.weigh(weight)

    def gather(self, value: Any) -> list[Any]:
        """Every rank's `value`, by rank. All ranks call this after an epoch's inner loop."""
        return self._loop.gather(value)

    def log(self, scalars: Mapping[str, Any] | None = None, /, **more: Any) -> None:
        """As `Worker.log`. It does nothing for padding."""
        if not self.is_padding:
            self._loop.member.log(scalars, **more)

    def request_stop(self, *, for_good: bool = False) -> None:
        """End both loops on all ranks, before the next update. Any thread may call this.

        Args:
            for_good: The run is then complete, and does not go on when it is resumed.
        """
        self._loop.member.request_stop(for_good=for_good)

    def request_save(self) -> None:
        """Write a checkpoint soon. Any thread may call this."""
        self._loop.member.request_save()
