"""Each sample counts once in each epoch, as the weights themselves show.

Every batch that any rank trains on pushes a weight of its own away from zero. So the final model
says which batches have been applied, without a word from the ledger.
"""

import operator
import random

import numpy as np
import pytest
import trio

from nexus_elastic.training import Async, Cadence, DiLoCo, Sync, TrainedState, open_worker
from nexus_trio import Config, Evicted, PeerFailed, QuorumLost, TransportUnavailable
from nexus_trio.testing import Crashed, open_simulation
from support.models import SGD, Model, succeeded

SLOTS = 600
POLICIES = {
    "sync": Sync(),
    "global_batch": Sync(global_batch=7),
    "cadence": Cadence(2),
    "diloco": Cadence(1, gamma=0, outer=DiLoCo()),
    "async": Async(anchor=1),
}


class Census:
    def __init__(
        self,
        size,
        policy,
        epochs=2,
        dice=None,
        on_start=lambda: None,
        call=operator.call,
        **options,
    ):
        self.size, self.epochs, self.dice = size, epochs, dice or random.Random(0)
        self.options = {"policy": policy, "epochs": epochs} | options
        self.on_start, self.call = on_start, call
        self.batches = []  # By slot: the epoch and the indices.

    async def main(self):
        model = Model(slots=np.zeros(SLOTS))
        pause = self.dice.choice([0, 0.001, 0.003, 0.01])
        options = {"batch_size": self.dice.randint(1, 4)} | self.options
        async with open_worker(model, SGD(model), range(self.size), **options) as worker:
            self.on_start()
            while plan := await self.call(worker.next_plan):
                while batch := await self.call(worker.next_batch):
                    assert batch.data.tolist() == batch.indices
                    model.grads["slots"][len(self.batches)] = -1
                    self.batches.append((plan.epoch, batch.indices))
                    await trio.sleep(pause)
                    if self.dice.random() < 0.02:
                        worker.request_sync()
                    await self.call(worker.step, 0)
            return await self.call(worker.finish)

    def applied(self, state):
        slots = np.flatnonzero(state.params["slots"])
        batches = [self.batches[slot] for slot in slots]
        return sorted((epoch, index) for epoch, indices in batches for index in indices)

    def check(self, states):
        every = [(epoch, index) for epoch in range(self.epochs) for index in range(self.size)]
        assert self.applied(states[0]) == sorted(every * self.options.get("augment", 1))
        for state in states:
            assert state.complete
            assert (state.params["slots"] == states[0].params["slots"]).all()


@pytest.mark.sim_seeds(12)
@pytest.mark.parametrize("policy", POLICIES)
async def test_whoever_crashes_stalls_or_joins(sim_seed, policy):
    dice = random.Random(f"{sim_seed} {policy}")
    n, joins, started = dice.randint(2, 5), dice.randint(0, 2), []
    spared, stalled = dice.randrange(n), []

    def plan():
        started.append(None)
        if len(started) == n:
            for _ in range(joins):
                sim.join(at=sim.now + dice.uniform(0, 0.02))
            for rank in set(dice.choices(range(n + joins), k=3)) - {spared}:
                sim.crash(rank, after_frames=dice.randrange(15, 120))
            if n > 2 and dice.random() < 0.3:
                stalled.append((spared + 1) % n)
                sim.stall(stalled[0], 8, after_frames=dice.randrange(15, 120))

    config = Config(stall_timeout=3)
    size, augment = dice.choice([1, 3, 10, 41]), dice.choice([1, 1, 2])
    census = Census(size, POLICIES[policy], 2, dice, plan, config=config, augment=augment)
    async with open_simulation(sim_seed, require_faults=False) as sim:
        results = await sim.run(n, census.main)
    for rank, result in enumerate(results):
        too_late = (PeerFailed, TransportUnavailable) if rank >= n else ()
        if not isinstance(result, (Crashed, Evicted, QuorumLost, *too_late)):
            succeeded([result])
    # Crashes and a stall at one time may leave no majority.
    if not (stalled and isinstance(results[spared], QuorumLost)):
        succeeded([results[spared]])
    if states := [each for each in results if isinstance(each, TrainedState)]:
        census.check(states)


@pytest.mark.sim_seeds(5)
@pytest.mark.parametrize("policy", POLICIES)
async def test_wherever_a_call_is_cancelled(sim, sim_seed, policy):
    dice, cancelled = random.Random(sim_seed), []

    async def impatiently(method, *args):
        for _ in range(3):
            with trio.move_on_after(dice.uniform(0, 0.001)):
                return await method(*args)
            cancelled.append(method.__name__)
            if method.__name__ == "step":  # It has counted all the same.
                return None
        return await method(*args)

    census = Census(21, POLICIES[policy], 2, dice, call=impatiently, evaluate=lambda model: 1)
    states = succeeded(await sim.run(3, census.main))
    census.check(states)
    assert "step" in cancelled and all(each.evaluations == {0: 1, 1: 1} for each in states)


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize(("size", "ranks"), [(2, 5), (9, 4)], ids=["tiny dataset", "idle rank"])
async def test_ranks_without_a_batch_cost_no_sample(sim, policy, size, ranks):
    census = Census(size, POLICIES[policy], epochs=3, batch_size=3)
    census.check(succeeded(await sim.run(ranks, census.main)))


@pytest.mark.parametrize("victim", range(3))
@pytest.mark.parametrize("frames", range(8, 44, 3))
async def test_ten_samples_three_ranks_and_one_death(sim, victim, frames):
    """With one update in the epoch, every weight shows its batch's share of the ten samples."""
    sim.crash(victim, after_frames=frames)
    census = Census(10, Sync(global_batch=10), epochs=3, batch_size=3)
    results = await sim.run(3, census.main)
    assert isinstance(results.pop(victim), Crashed)
    census.check(succeeded(results))
    weights = results[0].params["slots"]
    for slot in np.flatnonzero(weights):
        assert weights[slot] == pytest.approx(0.1 * len(census.batches[slot][1]) / 10)


@pytest.mark.parametrize("policy", POLICIES)
async def test_across_a_crash_of_all_and_a_restart_on_other_ranks(policy, tmp_path):
    census = Census(40, POLICIES[policy], save_path=tmp_path, save_every=1)

    census.dice.choice = lambda choices: 0.01
    async with open_simulation() as sim:
        for rank in range(3):
            sim.crash(rank, at=0.05)
        assert all(isinstance(each, Crashed) for each in await sim.run(3, census.main))
    assert len(list(tmp_path.glob("checkpoint-*"))) in (1, 2)
    async with open_simulation() as sim:
        census.check(succeeded(await sim.run(2, census.main)))
