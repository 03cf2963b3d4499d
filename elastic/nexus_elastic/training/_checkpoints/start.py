"""How the founders of a run agree where it starts."""

import logging
from typing import Any

from nexus_collectives import all_gather_values, broadcast_value
from nexus_elastic import ElasticWorld
from nexus_trio import Communicator, ConfigError

from .._options import check_equal
from .._progress import RoundReport
from .._run import Run
from .._threads import in_thread
from .file_format import check_storable
from .folder import Checkpoints, Found

logger = logging.getLogger("nexus_trio")


async def start(world: ElasticWorld, run: Run, checkpoints: Checkpoints | None) -> None:
    """From the newest checkpoint that any of them holds, or else from rank 0's model."""
    found = Found() if checkpoints is None else await in_thread(checkpoints.find)
    own = {
        "settings": run.settings,
        "batch_size": run.options.batch_size,
        "samples": found.samples,
        "path": found.path,
        "refusals": found.refusals,
    }

    async def start_training(comm: Communicator) -> tuple[list[Any], int, Any, Any]:
        offers = await all_gather_values(comm, own)
        for rank, offer in enumerate(offers):
            whose = f"on rank {rank} (host {comm.members[rank].host}, pid {comm.members[rank].pid})"
            check_equal(run.settings, offer["settings"], whose, "They must be equal.")
        root = max(range(comm.size), key=lambda rank: offers[rank]["samples"])
        state = (found.state or run.checkpoint()) if comm.rank == root else None
        state = await broadcast_value(comm, state, root)
        unsaved = run.replica.read_unsaved() if comm.rank == 0 else None
        return offers, root, state, await broadcast_value(comm, unsaved)

    offers, root, state, unsaved = await world.step(start_training, admit=False)
    refusals = sorted({refusal for offer in offers for refusal in offer["refusals"]})
    path = offers[root]["path"]
    if refusals and path is None:
        advice = "No checkpoint is good. Remove them to start afresh."
        raise ConfigError("\n".join([*refusals, advice]))
    if world.comm.rank == 0:
        for refusal in refusals:
            logger.warning("%s. The run resumes from %s.", refusal, path)
    run.replica.write_unsaved(unsaved)
    pairs = zip(world.comm.members, offers, strict=True)
    run.resume(
        state, path or "rank 0", [RoundReport(m.id, offer["batch_size"]) for m, offer in pairs]
    )
    if checkpoints is not None:
        check_storable(run.checkpoint())
