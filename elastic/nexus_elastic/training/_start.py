"""How the founders of a run agree where it starts."""

import logging
from typing import Any

from nexus_collectives import all_gather_values, broadcast_value
from nexus_elastic import ElasticWorld
from nexus_trio import Communicator, ConfigError
from nexus_trio._internal import new_token

from ._checkpoints.file_format import check_storable
from ._checkpoints.folder import Folder, Found
from ._health import name_rank
from ._options import check_equal
from ._progress import RoundReport
from ._run import Run
from ._steps import gather
from ._threads import in_thread

logger = logging.getLogger("nexus_trio")


async def start(world: ElasticWorld, run: Run, folder: Folder | None) -> list[RoundReport]:
    """From the newest checkpoint that any of them holds, or else from rank 0's script.

    Returns a report for each founder, with its batch size and its folder.
    """
    run.session = await _agree_on_settings(world, run)
    found, refusal = Found(), None
    if folder is not None:
        try:
            await in_thread(folder.claim, run.session)
            found = await in_thread(folder.find)
        except ConfigError as error:  # The others must not go on without this rank's checkpoint.
            refusal = str(error)
    own = {
        "batch_size": run.options.batch_size,
        "folder": folder and str(folder.path),
        "samples": found.state["samples"] if found.state else -1,
        "path": found.path and str(found.path),
        "damaged": list(found.damaged.values()),
        "refusal": refusal,
    }

    async def start_training(comm: Communicator) -> tuple[list[Any], int, Any, Any]:
        offers = await all_gather_values(comm, own)
        root = max(range(comm.size), key=lambda rank: offers[rank]["samples"])
        state = (found.state or run.checkpoint()) if comm.rank == root else None
        state = await broadcast_value(comm, state, root)
        unsaved = (run.model.read_unsaved(), run.generators.entropy) if comm.rank == 0 else None
        return offers, root, state, await broadcast_value(comm, unsaved)

    offers, root, state, (unsaved, entropy) = await world.step(start_training, admit=False)
    if refusal := next(filter(None, (each["refusal"] for each in offers)), None):
        raise ConfigError(refusal)
    damaged = sorted({sentence for offer in offers for sentence in offer["damaged"]})
    if (path := offers[root]["path"]) is None and damaged:
        advice = "No checkpoint is good. Remove them to start afresh."
        raise ConfigError("\n".join([*damaged, advice]))
    founders = [
        RoundReport(member.id, offer["batch_size"], folder=offer["folder"])
        for member, offer in zip(world.comm.members, offers, strict=True)
    ]
    run.generators.entropy |= entropy
    run.model.write_unsaved(unsaved)
    if path is None:
        run.start(state, founders)
    else:
        run.resume(state, founders, path)
        if world.comm.rank == 0:
            for sentence in damaged:
                logger.warning("%s", sentence)
            logger.warning("the run resumes from %s: %s", path, _position(run))
    if folder is not None:
        check_storable(run.checkpoint())
    return founders


async def _agree_on_settings(world: ElasticWorld, run: Run) -> str:
    """Returns the session."""
    offers = await gather(world, "compare_settings", (run.settings, new_token().hex()))
    for rank, (settings, _) in enumerate(offers):
        whose = f"on {name_rank(world.comm, rank)}"
        check_equal(run.settings, settings, whose, "They must be equal.")
    session: str = offers[0][1]
    return session


def _position(run: Run) -> str:
    ledger, total = run.progress.ledger, run.total_steps
    text = f"{ledger.samples} samples, epoch {ledger.epoch}, step {run.progress.steps}"
    text += "" if total is None else f" of {total}"
    if rates := run.optimizer.rates():
        text += f", learning rate {rates[0]:.3g}"
    if run.has_stopped_early:
        return f"{text}. It has stopped early, and trains no further."
    return f"{text}. It is complete." if run.is_at_end else text
