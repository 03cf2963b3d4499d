"""What a round's reports may show to be wrong. All ranks hold the same, and so all raise alike."""

import logging
import math
from collections.abc import Callable, Sequence

from nexus_trio import Communicator, ConfigError
from nexus_trio._internal import name_rank as name_process

from ._data.ledger import UNKNOWN
from ._errors import TrainingError
from ._models.protocols import is_sound
from ._policy import Local
from ._progress import RoundReport
from ._run import Run
from ._skips import Blame, Skips

logger = logging.getLogger("nexus_trio")


def name_rank(comm: Communicator, rank: int) -> str:
    return name_process(rank, comm.members[rank].host, comm.members[rank].pid)


def blame(run: Run, comm: Communicator, indices: Sequence[int]) -> Blame:
    """On this rank's samples."""
    samples = run.loader.source.describe(indices) if indices else "no sample"
    return Blame(f"{name_rank(comm, comm.rank)}, with {samples}", tuple(indices))


def join_blames(blames: Sequence[Blame]) -> Blame:
    text = " and ".join(each.text for each in blames) or "the sum over all ranks"
    return Blame(text, tuple(index for each in blames for index in each.indices))


def check_data(run: Run, comm: Communicator, reports: Sequence[RoundReport]) -> None:
    orders = {each.order: rank for rank, each in enumerate(reports) if each.order}
    if len(orders) > 1:
        ranks = " and ".join(name_rank(comm, rank) for rank in sorted(orders.values())[:2])
        raise ConfigError(f"the order of the samples differs between {ranks}. It must be the same.")
    size = run.progress.ledger.size
    for rank, each in enumerate(reports):
        if UNKNOWN not in (size, each.size) and size != each.size:
            raise ConfigError(
                f"the shards have {each.size} samples on {name_rank(comm, rank)}, but {size} on "
                "another rank, or before a resume"
            )
        size = min(size, each.size)


def agree_on_rates(
    run: Run, comm: Communicator, reports: Sequence[RoundReport]
) -> tuple[float, ...]:
    """A rank that has had no batch may not have come to the line that sets its rate."""
    working = [rank for rank, each in enumerate(reports) if each.steps]
    rates = reports[working[0]].rates
    if isinstance(run.options.policy, Local) and run.options.scheduler is None:
        return rates  # The ranks take different steps anyway.
    for rank in working[1:]:
        other = reports[rank].rates
        if len(other) != len(rates) or not all(map(math.isclose, rates, other)):
            raise TrainingError(
                f"the learning rate is {list(rates)} on {name_rank(comm, working[0])}, but "
                f"{list(other)} on {name_rank(comm, rank)}. All ranks need one schedule: pass it "
                "as `scheduler`, or set the rate in `on_update`. If it follows a metric, that must "
                "be the same on all ranks."
            )
    if reports[comm.rank].rates != rates and len(reports[comm.rank].rates) == len(rates):
        run.optimizer.set_rates(rates)
    return rates


def note_update(
    run: Run,
    norm: float | None,
    loss: float,
    scale: float,
    culprit: Callable[[], Blame],
    *,
    warns: bool,
) -> None:
    """Of one update, with the scaler's `scale` before it. It has no `norm` if it had no weight."""
    if norm is None:
        run.skips = run.skips.after_empty(culprit())
    elif is_sound(norm):
        run.skips = run.skips.after_update()
    elif scale <= 1 or not math.isfinite(loss):  # Or else the scaler is finding its level.
        run.skips = run.skips.after_bad(blamed := culprit())
        if warns:
            logger.warning(
                "an update is skipped, since its gradient is not finite: %s", blamed.text
            )


def all_skips(run: Run, reports: Sequence[RoundReport]) -> list[Skips]:
    """After the commit: each rank's, or under `Sync` the group's."""
    is_local = isinstance(run.options.policy, Local)
    return [each.skips for each in reports] if is_local else [run.skips]


def check_learning(run: Run, everyone: Sequence[Skips]) -> None:
    has_learnt = any(each.has_learnt for each in everyone)
    for skips in everyone:
        if skips.is_hopeless(run.options.max_skips, is_end=run.is_done, has_learnt=has_learnt):
            run.is_fit_to_save = False  # A resume would begin after the samples that were skipped.
            raise TrainingError(skips.explain(), samples=join_blames(skips.blames).indices)


def ruin(run: Run, text: str, samples: Sequence[int] = ()) -> TrainingError:
    run.is_fit_to_save = False
    advice = "The model has diverged, and is not saved: the last checkpoint stays."
    return TrainingError(f"{text}. {advice}", samples=samples)
