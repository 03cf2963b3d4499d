"""A random life of an elastic world in the simulator, and what must hold at its end."""

import math
import random
from contextlib import suppress

import numpy as np
import trio

from nexus_collectives import all_reduce, start
from nexus_elastic import open_elastic_world
from nexus_trio import (
    CollectiveAborted,
    CollectiveTimeout,
    Config,
    Evicted,
    PeerFailed,
    QuorumLost,
    TransportUnavailable,
)
from nexus_trio.testing import Crashed, open_simulation

STEPS = 12
FAILED = "failed"
FAULTS = ["crash", "crash", "restart", "power", "stall", "partition", "drop", "close", "close"]
TIMEOUTS = {"unreachable_timeout": 1, "stall_timeout": 2.5, "timeout": 30}


def share(member_id, step):
    return (member_id + 1) * (step + 7) % 1009


class BadBatch(Exception):
    pass


async def add_shares(comm, step, x, pause, raiser):
    """It reduces its argument in place: within the even and the odd ranks, and then among all."""
    await trio.sleep(pause)
    if raiser == comm.members[comm.rank].id:
        raise BadBatch
    half = comm.subgroup(range(comm.rank % 2, comm.size, 2))
    async with trio.open_nursery() as nursery:
        count = start(nursery, all_reduce, comm, 1, tag=1)
        await all_reduce(half, x)
    total = await all_reduce(comm, x * (half.rank == 0))
    assert await count.wait() == comm.size
    return [int(total[0]), [member.id for member in comm.members]]


class Life:
    def __init__(self, sim):
        self.sim = sim
        self.dice = dice = random.Random(sim.seed)
        self.n = dice.randint(2, 6)
        self.topology = dice.choice(["full_mesh", "full_mesh", "k_regular:2", "hypercube"])
        self.policy = dice.choice(["recover", "recover", "recover", "manual"])
        self.pause = dice.choice([0, 0.001, 0.3])
        self.leaves = {dice.randrange(STEPS): dice.random() for _ in range(dice.randint(0, 2))}
        # Rank 0 may host the rendezvous, which then dies with it.
        self.rendezvous = dice.choice([None, None, "sim://10.0.0.1:7"])
        self.launcher = dice.random() < 0.75
        self.raisers = {
            dice.randrange(STEPS): dice.randrange(self.n) for _ in range(dice.randint(0, 2))
        }
        self.cancels = {
            dice.randrange(STEPS): dice.randrange(self.n) for _ in range(dice.randint(0, 1))
        }
        self.only_exits = self.launcher and not self.cancels
        self.epochs = {}  # What each epoch has been to anyone.
        self.formed = 0
        self.has_begun_anew = False

    def plan(self):
        """Faults are planned once the world has formed, and count the frames from its start."""
        sim, dice = self.sim, self.dice
        total = self.n + (joins := dice.randint(0, 3))
        for _ in range(joins):
            sim.join(after_frames=dice.randrange(1, 40 * self.n))
        for _ in range(dice.randint(1, 4)):
            rank, frames = dice.randrange(total), dice.randrange(1, 60)
            kind = dice.choice(FAULTS)
            self.only_exits &= kind in ("crash", "restart")
            if kind in ("crash", "power"):
                sim.crash(rank, silent=kind == "power", after_frames=frames)
            elif kind == "restart":
                sim.restart(rank, after_frames=frames)
            elif kind == "close":
                connection, reset = dice.choice(["lifeline", "link"]), dice.random() < 0.5
                other = (rank + dice.randrange(1, total)) % total
                sim.close(rank, other, connection, reset=reset, after_frames=frames * self.n)
            elif kind == "stall":
                sim.stall(rank, dice.choice([0.1, 2.4, 2.6, 8]), after_frames=frames)
            elif kind == "drop":
                sim.drop(rank, (rank + 1) % total, frames // 3 + 1)
            else:
                ranks = dice.sample(range(total), dice.randint(2, total))
                cut = dice.randrange(1, len(ranks))
                sim.partition(ranks[:cut], ranks[cut:], after_frames=frames * self.n)
                sim.repair(at=dice.uniform(0, 5))

    async def main(self):
        state = {"history": []}
        config = Config(rendezvous=self.rendezvous, topology=self.topology, **TIMEOUTS)
        async with open_elastic_world(state, on_failure=self.policy, config=config) as world:
            if world.epoch == 0 and self.formed >= self.n:
                self.has_begun_anew = True  # That is right only if the first world is over.
                return None
            self.formed += 1
            if self.formed == self.n:
                self.plan()
            self.note(world)
            while (step := len(state["history"])) < STEPS:
                if step in self.leaves and world.comm.rank == world.comm.size - 1:
                    world.request_leave(int(self.leaves.pop(step) * world.comm.size))
                if step % 4 == 3:
                    await self.insist(world, world.boundary)
                state["history"].append(await self.take_step(world, step))
        return state["history"]

    async def take_step(self, world, step):
        me = world.comm.members[world.comm.rank].id
        x, pause = np.full(3, share(me, step)), self.pause * self.dice.random()
        patience = (
            pause + self.dice.uniform(0, 0.0006) if self.cancels.get(step) == me else math.inf
        )
        arguments = (add_shares, step, x, pause, self.raisers.get(step))
        with trio.move_on_after(patience), suppress(BadBatch, CollectiveAborted):
            entry = await self.insist(world, world.step, *arguments, admit=step % 4 < 2)
            assert not self.has_begun_anew
            assert entry[1] == [member.id for member in world.comm.members]
            return entry
        assert (x == share(me, step)).all()
        return FAILED

    async def insist(self, world, call, *args, **options):
        while True:
            try:
                return await call(*args, **options)
            except PeerFailed:
                assert self.policy == "manual"
                assert (await world.recover()).failed
            finally:
                self.note(world)

    def note(self, world):
        assert self.epochs.setdefault(world.epoch, world.comm.members) == world.comm.members

    def check(self, results):
        histories = sorted((each for each in results if isinstance(each, list)), key=len)
        is_complete = bool(histories) and len(histories[-1]) == STEPS
        for history in histories:  # After a member's last call has failed, the rest may try again.
            while history[-1:] == [FAILED]:
                history.pop()
        longest = max(histories, key=len, default=[])
        for history in histories:
            assert history == longest[: len(history)]
        for step, entry in enumerate(longest):
            if entry == FAILED:
                assert step in self.raisers or step in self.cancels
            else:
                assert entry[0] == sum(share(each, step) for each in entry[1])
                assert self.raisers.get(step) not in entry[1]

        for index, result in enumerate(results):
            # A joiner may come too late, or be the only one left and have no state.
            expected = [list, Crashed, type(None)]
            if index >= self.n:
                expected += [PeerFailed, TransportUnavailable, QuorumLost]
                if self.rendezvous and "start-up failed" in str(result):
                    expected += [CollectiveTimeout]
            if not (self.only_exits and self.topology == "full_mesh"):
                expected += [Evicted, QuorumLost]
            if not isinstance(result, tuple(expected)):
                raise AssertionError(f"process {index} has ended badly") from result
        return is_complete


async def live(seed):
    """Return whether the job came to its last step."""
    async with open_simulation(seed, require_faults=False) as sim:
        life = Life(sim)
        with trio.fail_after(300):
            return life.check(await sim.run(life.n, life.main, launcher=life.launcher))
