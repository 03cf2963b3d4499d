"""`open_worker`: puts a run together, and sees that it is saved however it ends."""

from collections.abc import AsyncIterator, Callable, Iterator, MutableMapping
from contextlib import AsyncExitStack, ExitStack, aclosing, asynccontextmanager, contextmanager
from typing import Any

import attrs
import trio

from nexus_trio import Config, Evicted
from nexus_trio._internal import has_crashed
from nexus_trio.lowlevel import ungrouped

from .._protocol.proposal import Limits
from .._world import ElasticWorld, make_limits, open_run
from ._checkpoints.folder import Folder
from ._chores.agenda import Chores
from ._chores.saving import Saver
from ._data.loader import Loader
from ._data.prefetch import Prefetcher
from ._errors import Preempted, TrainingError
from ._feed import Feed
from ._late import catching_up
from ._learner import adapt
from ._options import Options, PathLike, Validation
from ._policy import Policy, Sync
from ._reporting.reporter import Reporter
from ._rounds import Rounds
from ._run import Run
from ._signals import Signals
from ._start import start
from ._threads import Thread, in_thread
from ._values import Update
from ._worker import Worker


@asynccontextmanager
async def open_worker(
    model: Any,
    optimizer: Any,
    dataset: Any,
    *,
    batch_size: int = 32,
    epochs: int | None = None,
    max_steps: int | None = None,
    seed: int = 0,
    policy: Policy = Sync(),  # noqa: B008 (It is frozen.)
    min_size: int = 1,
    max_size: int | None = None,
    config: Config | None = None,
    run: int | None = None,
    collate_fn: Callable[[list[Any]], Any] | None = None,
    augment: int = 1,
    transform: Callable[[Any, Any], Any] | None = None,
    order: Any = None,
    drop_last: bool = False,
    prefetch: int = 2,
    num_workers: int = 0,
    max_unreadable: int = 0,
    max_grad_norm: float | None = None,
    max_skips: int = 10,
    scaler: Any = None,
    scheduler: Any = None,
    state: MutableMapping[Any, Any] | None = None,
    on_update: Callable[[Worker, Update], object] | None = None,
    evaluate: Callable[[Any], Any] | None = None,
    validation: Validation | None = None,
    bf16_wire: bool = False,
    save_path: PathLike | None = None,
    save_every: int | None = None,
    save_interval: float | None = 900.0,
    keep: int | None = 2,
    progress: bool | None = None,
    metrics_path: PathLike | None = None,
    timeline_path: PathLike | None = None,
) -> AsyncIterator[Worker]:
    """Found a training run, resume it from a checkpoint, or join it if it is under way.

    A rank that leaves the block early leaves the run, and the others take over its samples. With a
    `save_path` it saves first, however it leaves, and after SIGTERM the block raises `Preempted`.

    Args:
        model: A `torch.nn.Module`, or an object with the dicts ``params`` and ``grads``, and
            optionally ``buffers``, of numpy arrays.
        optimizer: It has ``step``, ``state_dict`` and ``load_state_dict``.
        dataset: It has ``__len__``, and ``__getitem__`` or ``get_batch(indices)``. Or it is
            `Shards`.
        batch_size: This rank's. It may differ from the others'.
        epochs: By default 1, or with `max_steps` as many as those take.
        max_steps: The run ends after so many steps.
        seed: Of the samples' order, and of `transform`.
        min_size, max_size, config, run: As in `open_elastic_world`.
        collate_fn: Makes a batch of a list of samples.
        augment: How often each sample appears in an epoch.
        transform: ``transform(sample, rng)`` returns the sample to train on. The numpy generator
            is seeded by the sample, its repeat, the epoch and `seed`.
        order: ``order(epoch, rng)`` returns the indices of an epoch. A sampler will do too.
        drop_last: Whether to drop the samples at an epoch's end that do not fill a step.
        prefetch: How many batches a thread, or each worker, loads ahead. With 0 there is no thread.
        num_workers: Processes that load the batches.
        max_unreadable: How many samples that no rank can read may be left out.
        max_grad_norm: Clips the gradient of each update.
        max_skips: How many updates in a row may be skipped before the run fails.
        scaler: A `torch.amp.GradScaler`.
        scheduler: One that is stepped as the group commits samples, or a function that makes one
            of `Worker.total_steps`. One that takes a metric is stepped after each validation.
        state: The program's own objects by name, which are saved, and sent to joiners.
        on_update: ``on_update(worker, update)`` runs once for every `Update`, on every rank.
        evaluate: ``evaluate(model)`` runs after each epoch, on one rank and in a thread.
        validation: Held-out data that the ranks share, with early stopping.
        bf16_wire: Send gradients or steps as bfloat16.
        save_path: A folder for checkpoints.
        save_every: Steps between checkpoints. By default there is one after each epoch.
        save_interval: The most seconds between checkpoints, or None.
        keep: How many checkpoints stay, besides the best. With None all do.
        progress: Whether to draw a bar. By default there is one on a terminal.
        metrics_path: A file to which metrics are added, as JSON Lines.
        timeline_path: A file to which a timeline of all ranks is added, in Chrome's trace format.
    """
    given = locals()
    options = Options(**{name: given[name] for name in given.keys() & attrs.fields_dict(Options)})
    limits = make_limits(min_size, max_size)
    training = Run(adapt(model, optimizer, options), dataset, options)
    reader = Thread("prefetch", wanted=bool(options.prefetch or options.num_workers))
    async with open_training(training, reader, Rounds, limits, config, run) as worker:
        yield worker


@asynccontextmanager
async def open_training(
    training: Run,
    reader: Thread,
    kind: type[Rounds],
    limits: Limits,
    config: Config | None,
    run: int | None,
) -> AsyncIterator[Worker]:
    """The `reader` loads for both training and validation, since a dataset may need one thread."""
    options, signals = training.options, Signals()
    folder = None if options.save_path is None else Folder(options.save_path, options.keep)
    async with AsyncExitStack() as stack:
        stack.enter_context(_well_if_drained(signals))
        stack.callback(training.generators.hand_back)
        handlers = stack.enter_context(ExitStack())  # They outlast the last save.
        if folder is not None:
            stack.callback(folder.release)
        writer = await stack.enter_async_context(aclosing(Thread("checkpoints")))
        saver = Saver(training, folder, writer)
        prefetchers = await stack.enter_async_context(_open_prefetchers(training, reader))
        await stack.enter_async_context(_saving_at_exit(training, saver))
        async with catching_up(training, config):
            key = (training.model.module, training.loader.source.dataset)
            opening = open_run(training, limits, "recover", config, run, key, is_plain=True)
            world = await stack.enter_async_context(opening)
        if not training.has_joined:
            saver.note_round(await start(world, training, folder))
        elif folder is not None:
            await in_thread(folder.claim, training.session)
        stack.callback(training.schedule.note_use)
        stack.enter_context(training.optimizer.reserved())
        if folder is not None:
            handlers.enter_context(signals.installed())
        rounds = _open_rounds(kind, world, training, saver, *prefetchers, signals, config)
        async with rounds as worker:
            yield worker
        if signals.ending is not None:
            await saver.save_alone()
            raise _preempted(training, signals)
    if signals.ending is not None:  # It has come while this rank was leaving.
        raise _preempted(training, signals)


@contextmanager
def _well_if_drained(signals: Signals) -> Iterator[None]:
    """No launcher is to take it for a failure. The world is left as after a signal, at once."""
    try:
        yield
    except Preempted as ending:
        if signals.is_drained:
            ending.code = 0
        raise


def _preempted(run: Run, signals: Signals) -> Preempted:
    assert signals.ending is not None
    run.drop_local_work()
    ending = Preempted(signals.ending, run.result())
    if signals.is_drained:
        ending._reason = "an operator has drained it"
    return ending


@asynccontextmanager
async def _open_prefetchers(
    run: Run, thread: Thread
) -> AsyncIterator[tuple[Prefetcher, Prefetcher | None]]:
    """For training and for validation."""
    options, held_out = run.options, None
    async with aclosing(thread):
        if options.validation is not None:
            dataset = options.validation.dataset
            loader = Loader(dataset, run.model, run.generators, options, training=False)
            held_out = Prefetcher(loader, thread, options)
        async with aclosing(Prefetcher(run.loader, thread, options)) as training:
            yield training, held_out


@asynccontextmanager
async def _saving_at_exit(run: Run, saver: Saver) -> AsyncIterator[None]:
    """It comes after the world has been left, so that the other ranks need not wait for it."""
    try:
        yield
    except (Evicted, GeneratorExit):  # The others have gone on, or nothing can be awaited.
        raise
    except BaseException as error:
        if run.progress.ledger.samples and not has_crashed():
            try:
                await saver.save_alone()
            except TrainingError as failure:
                if str(failure) != str(error):
                    error.add_note(str(failure))
        raise
    if run.progress.ledger.samples:
        await saver.save_alone()


@asynccontextmanager
async def _open_rounds(
    kind: type[Rounds],
    world: ElasticWorld,
    run: Run,
    saver: Saver,
    training: Prefetcher,
    held_out: Prefetcher | None,
    signals: Signals,
    config: Config | None,
) -> AsyncIterator[Worker]:
    reporter = Reporter(world, run)
    saver.begin(world, reporter)
    chores = Chores(world, run, training, held_out, saver, reporter)
    run.model.clear_gradients()
    with ungrouped(deeply=False):
        async with trio.open_nursery() as nursery:
            rounds = kind(world, run, Feed(run, training), chores, reporter, signals, nursery)
            worker = Worker(world, run, rounds, saver, reporter, signals, config)
            nursery.start_soon(worker._save_when_told_to_end)
            try:
                await worker._begin()
                yield worker
                await worker._end()
            except BaseException as error:
                worker._name_batch_in(error)
                raise
            finally:
                worker._is_closed = True
                reporter.close()
            nursery.cancel_scope.cancel()
