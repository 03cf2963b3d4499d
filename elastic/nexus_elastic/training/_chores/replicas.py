"""Compares what must be the same on all ranks, by hashes, and mends what has drifted."""

import logging
import math
from collections import Counter
from numbers import Real
from typing import Any

import trio

from nexus_collectives import all_gather_values, broadcast_value
from nexus_elastic import ElasticWorld
from nexus_trio import Communicator

from .._digest import digest
from .._errors import TrainingError
from .._health import name_rank, ruin
from .._policy import Sync
from .._run import Run
from .._steps import gather

Name = tuple[str, Any]  # The kind of a part, and its key within that kind.

logger = logging.getLogger("nexus_trio")


class Comparer:
    def __init__(self, world: ElasticWorld, run: Run) -> None:
        self._world = world
        self._run = run
        self._has_warned_of: set[Name] = set()

    def _parts(self) -> dict[Name, Any]:
        run = self._run
        parts: dict[Name, Any] = {("model", name): x for name, x in run.committed().items()}
        parts |= {("outer", name): each for name, each in run.averager.state_dict().items()}
        parts |= {("state", key): each for key, each in run.user_state.read().items()}
        parts["extra state", None] = run.buffers.committed_extra
        if isinstance(run.options.policy, Sync):  # Under the others, each rank has its own.
            parts["optimizer", None] = run.optimizer.state_dict()
        return parts

    async def compare(self) -> None:
        run, world = self._run, self._world
        parts = self._parts() if world.comm.size > 1 else {}
        digests = {name: digest(each) for name, each in parts.items()}
        summaries = await gather(world, "compare_replicas", (digest(digests), run.ruined()[:1]))
        for rank, (_, ruined) in enumerate(summaries):
            if ruined:
                where = name_rank(world.comm, rank)
                raise ruin(run, f"{ruined[0]} has ceased to be finite on {where}")
        if len({each for each, _ in summaries}) == 1:
            return
        if ("optimizer", None) in parts:
            self._check_hyperparameters(
                await gather(world, "compare_replicas", run.optimizer.hyperparameters())
            )

        @trio.lowlevel.enable_ki_protection
        async def mend_replicas(comm: Communicator) -> dict[Name, Any]:
            givers = _choose_givers(await all_gather_values(comm, digests))
            values: dict[Name, Any] = {}
            for giver in sorted(set(givers.values())):
                names = [name for name in givers if givers[name] == giver]
                offer = {name: parts[name] for name in names} if comm.rank == giver else None
                values |= await broadcast_value(comm, offer, giver)
            return values

        values = await world.step(mend_replicas, admit=False)
        self._warn(list(values))
        self._take({name: x for name, x in values.items() if digest(x) != digests.get(name)})

    def _check_hyperparameters(self, everyone: list[dict[str, Any]]) -> None:
        for rank, theirs in enumerate(everyone):
            for name in sorted(everyone[0].keys() | theirs.keys()):
                if not _is_close(first := everyone[0].get(name), other := theirs.get(name)):
                    raise TrainingError(
                        f"the optimizer's {name} is {first} on rank 0, but {other} on "
                        f"{name_rank(self._world.comm, rank)}. All ranks need one schedule: pass "
                        "it as `scheduler`, or set it in `on_update`."
                    )

    def _take(self, values: dict[Name, Any]) -> None:
        def of_kind(wanted: str) -> dict[Any, Any]:
            return {key: value for (kind, key), value in values.items() if kind == wanted}

        run = self._run
        run.mend(of_kind("model"), values.get(("extra state", None)))
        run.averager.load_state_dict(of_kind("outer"), {})
        run.user_state.write(of_kind("state"))
        if ("optimizer", None) in values:
            run.optimizer.load_state_dict(values["optimizer", None])

    def _warn(self, names: list[Name]) -> None:
        if self._world.comm.rank == 0 and not self._has_warned_of.issuperset(names):
            self._has_warned_of.update(names)
            shown = [kind if key is None else f"{kind}[{key!r}]" for kind, key in names]
            logger.warning(
                "the ranks differed in %s, and are now alike again. Whatever changes these "
                "outside the optimizer belongs in on_update.",
                ", ".join(shown[:5] + ["..."] * (len(shown) > 5)),
            )


def _choose_givers(everyone: list[dict[Name, bytes]]) -> dict[Name, int]:
    """For each part that differs, the first rank that has it as most have.

    The program's own state is the first rank's, since that one runs `evaluate`.
    """
    givers = {}
    for name in dict.fromkeys(name for each in everyone for name in each):
        digests = [each.get(name) for each in everyone]
        if len(set(digests)) > 1:
            votes = Counter(filter(None, digests))
            wanted = next(iter(votes)) if name[0] == "state" else votes.most_common(1)[0][0]
            givers[name] = digests.index(wanted)
    return givers


def _is_close(one: Any, other: Any) -> bool:
    """Hosts may round a schedule differently."""
    if isinstance(one, tuple | list) and isinstance(other, tuple | list):
        return len(one) == len(other) and all(map(_is_close, one, other))
    if isinstance(one, Real) and isinstance(other, Real):
        return math.isclose(one, other, rel_tol=1e-6)
    return digest(one) == digest(other)
