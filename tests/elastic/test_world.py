"""What `open_elastic_world` promises, in the simulator."""

import contextlib
import functools

import numpy as np
import pytest
import trio
import trio.lowlevel

from nexus_collectives import all_gather_values, all_reduce, barrier
from nexus_elastic import open_elastic_world, rebuild_excluding
from nexus_trio import (
    CollectiveAborted,
    CollectiveMismatch,
    Config,
    ConfigError,
    Evicted,
    PeerFailed,
    QuorumLost,
    RemoteError,
    call,
    open_world,
    serve,
)
from nexus_trio._startup.mesh import Mesh
from nexus_trio.testing import Crashed, open_simulation
from support.docs_code import code_blocks

TOPOLOGIES = pytest.mark.parametrize("topology", ["full_mesh", "k_regular:2", "hypercube"])


async def count(comm):
    await trio.sleep(0.1)
    return await all_reduce(comm, 1)


async def idle(comm):
    await trio.lowlevel.checkpoint()


async def counting(steps=10, **options):
    """Returns the size of the world at each step."""
    state = {"sizes": []}
    async with open_elastic_world(state, **options) as world:
        while len(state["sizes"]) < steps:
            size = await world.step(count)
            state["sizes"].append(size)
    return state["sizes"]


def given(fn, **options):
    return functools.partial(fn, **options)


def kinds(results):
    return [type(each) for each in results]


async def test_the_example_in_the_docs_survives_a_death_and_takes_a_joiner(sim):
    program = {"__name__": "example"}
    exec(code_blocks("elastic.md")[0], program)
    sim.crash(0, after_frames=100)
    sim.join(after_frames=200)
    for weights in (await sim.run(3, program["main"]))[1:]:
        np.testing.assert_allclose(weights, 1 - 0.9**100)


# Steps and boundaries


async def test_a_boundary_with_nothing_pending_is_a_barrier(sim):
    async def main():
        async with open_elastic_world() as world:
            await trio.sleep(world.comm.rank)
            change = await world.boundary()
            return world.comm.rank, change, sim.now > 3, world.epoch, await count(world.comm)

    assert await sim.run(4, main) == [(rank, None, True, 0, 4) for rank in range(4)]


async def test_a_step_costs_one_round_of_votes(sim):
    def sent(comm):
        return sum(peer.bytes_sent for peer in comm.stats().values())

    async def main():
        async with open_elastic_world() as world:
            await world.boundary()
            before = sent(world.comm)
            for _ in range(10):
                await world.step(idle)
            return sent(world.comm) - before

    assert await sim.run(8, main) == [10 * 3] * 8  # A ballot of one byte in each of log p steps.


async def test_without_a_launcher_it_is_a_world_of_one():
    async with open_elastic_world() as world:
        assert await world.step(all_reduce, 5) == 5
        assert await world.boundary() is None
        world.request_leave()
        await world.boundary()
        pytest.fail("it has not left")
    assert world.left
    with pytest.raises(trio.ClosedResourceError):
        await world.step(count)


@pytest.mark.parametrize("topology", ["full_mesh", "k_regular:2"])  # A hypercube of 4 is a ring.
async def test_a_death_at_each_frame_of_a_step_gives_the_survivors_sum(topology):
    async def main():
        async with open_elastic_world(config=Config(topology=topology)) as world:
            x = np.full(1000, 10.0**world.comm.rank)
            own = x[0]
            totals = [await world.step(add, x) for _ in range(2)]
            assert (x == own).all()
            return totals

    async def add(comm, x):
        (total,) = set((await all_reduce(comm, x, out=np.empty_like(x))).tolist())
        return total

    seen = set()
    for frames in range(100):
        async with open_simulation(frames, require_faults=False) as sim:
            sim.crash(0, after_frames=frames)
            victim, *survivors = await sim.run(4, main)
        if not isinstance(victim, Crashed):
            break
        assert survivors[0] == survivors[1] == survivors[2]
        seen.add(tuple(survivors[0]))
    assert seen == {(1110, 1110), (1111, 1110), (1111, 1111)}


async def test_steps_of_different_functions_do_not_pair_up(sim):
    async def one(comm):
        pass

    async def other(comm):
        pass

    async def main():
        async with open_elastic_world() as world:
            with pytest.raises(CollectiveMismatch, match=r"(?s)step\(one.*step\(other"):
                await world.step(other if world.comm.rank else one)
            return await world.step(count)

    assert await sim.run(2, main) == [2, 2]


@pytest.mark.sim_seeds(5)
@pytest.mark.parametrize("wait", [barrier, lambda comm: comm.recv(1), idle])
async def test_a_caught_exception_fails_that_step_everywhere_and_the_next_works(sim, wait):
    async def fail_on_one(comm):
        if comm.rank == 1:
            raise ValueError("a bad batch")
        await wait(comm)

    async def main():
        async with open_elastic_world() as world:
            with pytest.raises((ValueError, CollectiveAborted)) as caught:
                await world.step(fail_on_one)
            return caught.type, await world.step(count)

    assert await sim.run(3, main) == [
        (CollectiveAborted, 3),
        (ValueError, 3),
        (CollectiveAborted, 3),
    ]


@pytest.mark.sim_seeds(5)
async def test_an_exception_on_every_rank_stays_itself(sim):
    async def fail(comm):
        await barrier(comm)
        await trio.sleep(comm.rank)
        raise ValueError

    async def main():
        async with open_elastic_world() as world:
            for _ in range(2):
                with pytest.raises(ValueError):
                    await world.step(fail)
            return await world.step(count)

    assert await sim.run(3, main) == [3, 3, 3]


async def test_members_that_raise_have_failed_and_the_rest_go_on(sim, caplog):
    async def work(comm):
        if comm.members[comm.rank].id in (0, 2):
            raise ValueError("a bad batch")
        return await count(comm)

    async def main():
        async with open_elastic_world() as world:
            try:
                return await world.step(work)
            finally:
                await trio.sleep(world.comm.rank)

    first, *others = await sim.run(3, main)
    assert (type(first), others[0], type(others[1])) == (ValueError, 1, ValueError)
    assert "ValueError: a bad batch" in caplog.text


async def test_a_member_that_missed_a_committed_step_cannot_go_on(sim):
    sim.link(1, 0, latency=1, at=0.5)

    async def main():
        async with open_elastic_world() as world:
            await trio.sleep(1)
            with trio.move_on_after(0.5):
                await world.step(idle)
            return await world.step(count)

    missed, went_on = await sim.run(2, main)
    assert isinstance(missed, Evicted) and "out of date" in str(missed)
    assert went_on == 1


@pytest.mark.parametrize("at", [0.05, 0.2])
async def test_a_member_that_is_cancelled_within_a_collective_has_only_failed(sim, at):
    async def work(comm):
        await trio.sleep(0.1 * comm.rank**2)
        return await count(comm)

    async def main():
        with trio.CancelScope() as scope:
            async with open_elastic_world() as world:
                if world.comm.rank == 0:
                    scope.relative_deadline = at
                return await world.step(work)

    assert await sim.run(3, main) == [None, 2, 2]


async def test_a_collective_that_is_aborted_at_every_attempt_is_not_retried_for_ever(sim):
    async def work(comm):
        with pytest.raises(TypeError) if comm.rank else contextlib.nullcontext():
            await all_reduce(comm, "text" if comm.rank else 1)

    async def main():
        async with open_elastic_world() as world:
            with pytest.raises(CollectiveAborted):
                await world.step(work)
            return await world.step(count)

    assert await sim.run(2, main) == [2, 2]


async def test_two_steps_at_once_are_refused(sim):
    async def main():
        async with open_elastic_world() as world:
            with pytest.raises(trio.BusyResourceError):
                await world.step(lambda comm: world.boundary())
            return await world.step(count)

    assert await sim.run(2, main) == [2, 2]


# Joining and leaving


@TOPOLOGIES
async def test_it_grows_from_two_to_five_and_shrinks_to_one(sim, topology):
    for _ in range(3):
        sim.join(at=0.5)

    async def main():
        async with open_elastic_world(config=Config(topology=topology)) as world:
            await trio.sleep(1)
            change = await world.boundary()
            seen = [(change.old_rank, change.new_size), await world.step(count)]
            while world.comm.size > 1:
                if world.comm.rank == 1:
                    world.request_leave(0)
                change = await world.boundary()
                assert (len(change.left), change.new_rank) == (1, change.old_rank - 1)
                seen.append(await world.step(count))
        return seen, world.left

    results = sorted(await sim.run(2, main), key=lambda result: len(result[0]))
    for rank, (seen, left) in enumerate(results):
        assert seen == [(rank if rank < 2 else None, 5), *range(5, 4 - rank, -1)]
        assert left == (rank < 4)


class Model:
    def __init__(self):
        self.weights = np.zeros(3)

    def state_dict(self):
        return {"weights": self.weights}

    def load_state_dict(self, saved):
        self.weights[:] = saved["weights"]


@pytest.mark.parametrize("nested", [False, True])
async def test_a_joiner_gets_the_state_of_an_object(sim, nested):
    sim.join(at=0.45)

    async def main():
        model = Model()
        async with open_elastic_world({"model": model} if nested else model) as world:
            first = model.weights[0]
            while model.weights[0] < 10:
                model.weights += await world.step(count)
        return first, model.weights[0]

    assert await sim.run(1, main) == [(0, 11), (5, 11)]


async def test_a_step_that_does_not_admit_puts_joins_and_leaves_off(sim):
    sim.join(at=0.05)

    async def main():
        state = {"sizes": []}
        async with open_elastic_world(state) as world:
            if world.comm.rank == 1 and not state["sizes"]:
                world.request_leave()
            while len(state["sizes"]) < 2:
                ids = [await world.step(founders, admit=not index) for index in range(3)]
                state["sizes"].append(ids)
        return state["sizes"]

    async def founders(comm):
        await count(comm)
        return [member.id if member.id < 2 else "new" for member in comm.members]

    before, after = [[0, 1]] * 3, [[0, "new"]] * 3
    assert await sim.run(2, main) == [[before, after], [before], [before, after]]


async def test_the_last_holder_of_the_state_hands_it_on_before_it_leaves(sim):
    sim.join(at=0.1)

    async def main():
        state = {"secret": None}
        async with open_elastic_world(state) as world:
            if world.epoch == 0:
                state["secret"] = 7
                await trio.sleep(1)
                world.request_leave()
            await world.boundary()
            return state["secret"], world.comm.size

    assert await sim.run(1, main) == [None, (7, 1)]


async def test_a_state_that_can_no_longer_be_sent_ends_the_joiner_and_no_member(sim):
    sim.join(at=0.1)

    async def main():
        state = {}
        async with open_elastic_world(state) as world:
            state["dice"] = np.random.default_rng(0)
            return [await world.step(count) for _ in range(5)]

    *founders, joiner = await sim.run(2, main)
    assert founders == [[2] * 5] * 2
    assert isinstance(joiner, TypeError) and "Generator" in str(joiner)


async def test_a_joiner_whose_givers_all_die_does_not_go_on_without_state(sim):
    sim.link(0, 1, bandwidth=1e6)
    sim.join(at=0.1)
    sim.crash(0, at=2)

    async def main():
        async with open_elastic_world({"big": np.zeros(10**6)}) as world:
            while True:
                await world.step(count)

    assert kinds(await sim.run(1, main)) == [Crashed, QuorumLost]


async def test_a_joiner_waits_for_room_and_raises_if_the_job_ends_first(sim):
    sim.join(at=0.1)
    sim.join(at=0.2)
    sim.crash(0, at=0.55)
    _, founder, spare, late = await sim.run(2, given(counting, max_size=2))
    assert founder == spare == [2] * 10
    assert isinstance(late, PeerFailed) and "has ended" in str(late)


async def test_below_min_size_the_survivors_wait_for_a_joiner(sim):
    sim.crash(0, at=0.55)
    sim.join(at=100)
    assert (await sim.run(3, given(counting, min_size=3)))[1:] == [[3] * 10] * 3


async def test_below_min_size_they_give_up_after_the_timeout(sim):
    sim.crash(0, at=0.55)
    results = await sim.run(3, given(counting, min_size=3, config=Config(timeout=20)))
    assert kinds(results) == [Crashed, QuorumLost, QuorumLost]
    assert "min_size is 3" in str(results[1]) and 20 < sim.now < 21


async def test_a_block_that_ends_early_has_left(sim):
    async def main():
        async with open_elastic_world() as world:
            if world.comm.rank == 0:
                return None
            return await world.step(count), [each.id for each in world.comm.members]

    assert await sim.run(3, main) == [None, (2, [1, 2]), (2, [1, 2])]


async def test_changes_come_in_order_and_end_with_the_block(sim):
    sim.crash(2, at=0.25)
    sim.join(at=0.5)

    async def watch(world, seen):
        async for change in world.changes():
            assert change.new_size == world.comm.size
            seen.append((change.old_size, change.new_size, len(change.joined), change.failed))

    async def main():
        state, seen = {"step": 0}, []
        async with trio.open_nursery() as nursery, open_elastic_world(state) as world:
            victim = world.comm.members[2]
            nursery.start_soon(watch, world, seen)
            while state["step"] < 10:
                await world.step(count)
                state["step"] += 1
        return seen == [(3, 2, 0, (victim,)), (2, 3, 1, ())]

    assert (await sim.run(3, main))[:2] == [True, True]


async def test_a_program_that_makes_no_step_hears_of_failures_too(sim):
    sim.crash(0, at=1)

    async def main():
        async with open_elastic_world() as world:
            change = await anext(world.changes())
            assert await world.recover() == change
            return change.new_rank, await count(world.comm)

    assert (await sim.run(3, main))[1:] == [(0, 2), (1, 2)]


async def test_handlers_outlive_changes_and_serve_joiners(sim):
    sim.crash(0, at=0.25)
    sim.join(at=0.5)

    async def main():
        state = {"step": 0}
        async with open_elastic_world(state) as world:
            me = world.comm.members[world.comm.rank].id
            async with serve(world.comm, {"who": lambda: me}):
                while state["step"] < 10:
                    await world.step(count)
                    state["step"] += 1
                answers = [await call(world.comm, each, "who") for each in world.comm.members]
                await world.boundary()
            return len(answers), answers == [each.id for each in world.comm.members]

    assert (await sim.run(3, main))[1:] == [(3, True)] * 3


async def test_an_old_communicator_is_closed_and_its_messages_are_gone(sim):
    sim.crash(2, at=0.05)

    async def main():
        async with open_elastic_world() as world:
            old, pair = (
                world.comm,
                world.comm.subgroup([world.comm.rank, (world.comm.rank + 1) % 3]),
            )
            await old.send("stale", 0)
            await world.step(count)
            for comm in (old, pair):
                with pytest.raises(trio.ClosedResourceError):
                    await comm.send("x", 0)
            await world.comm.send("fresh", 0)
            return world.comm.rank or [await world.comm.recv(rank) for rank in range(2)]

    assert (await sim.run(3, main))[:2] == [["fresh", "fresh"], 1]


# Failures


async def test_no_connection_is_made_among_the_survivors_of_a_death(sim, monkeypatch):
    dialed, dial = [], Mesh.dial
    monkeypatch.setattr(Mesh, "dial", lambda *args: dialed.append(sim.now) or dial(*args))
    sim.crash(0, at=0.55)
    results = await sim.run(4, counting)
    assert results[1:] == [[4] * 5 + [3] * 5] * 3
    assert dialed and max(dialed) < 0.1


@TOPOLOGIES
async def test_the_last_survivor_of_a_series_of_crashes_goes_on(sim, topology):
    for rank in range(5):
        sim.crash(rank, at=0.15 * (rank + 1))
    sizes = (await sim.run(6, given(counting, config=Config(topology=topology))))[-1]
    assert sizes == sorted(sizes, reverse=True) and (sizes[0], sizes[-1]) == (6, 1)


async def test_one_survives_when_all_the_others_exit_at_once(sim):
    for rank in range(4):
        sim.crash(rank, at=0.35)
    assert (await sim.run(5, counting))[-1] == [5] * 3 + [1] * 7


@pytest.mark.parametrize(("winners", "losers"), [([1, 2, 3], [0, 4]), ([0, 3], [1, 2])])
async def test_only_the_side_with_a_quorum_goes_on(sim, winners, losers):
    sim.partition(winners, losers, at=0.35)
    n = len(winners + losers)
    results = await sim.run(n, counting)
    assert [results[rank] for rank in winners] == [[n] * 3 + [len(winners)] * 7] * len(winners)
    assert kinds(results[rank] for rank in losers) == [QuorumLost] * 2
    assert f"reaches only 2 of the {n} members" in str(results[losers[0]])


@pytest.mark.sim_seeds(10)
async def test_a_broken_link_costs_only_its_junior_end(sim):
    sim.partition([1], [2], at=0.35)
    results = await sim.run(4, counting)
    assert isinstance(results.pop(2), Evicted)
    assert results[0] == results[1] == results[2] and results[0][-1] == 3


async def test_a_member_that_wakes_after_the_others_have_crashed_does_not_go_on_alone(sim):
    sim.stall(2, 20, at=0.35)
    sim.join(at=8)
    sim.crash(0, at=10)
    sim.crash(1, at=11)
    results = await sim.run(3, given(counting, steps=250, config=Config(stall_timeout=5)))
    assert kinds(results) == [Crashed, Crashed, Evicted, list]
    assert results[3][-1] == 1


async def test_under_manual_steps_raise_until_recover(sim):
    sim.crash(1, at=0.05)

    async def main():
        async with open_elastic_world(on_failure="manual") as world:
            assert await world.recover() is None
            for _ in range(2):
                with pytest.raises(PeerFailed, match="recover") as caught:
                    await world.step(count)
                assert (caught.value.ranks, caught.value.kind) == ((1,), "exited")
            change = await world.recover()
            return change.old_rank, change.new_rank, await world.step(count)

    assert (await sim.run(3, main))[::2] == [(0, 0, 2), (2, 1, 2)]


@TOPOLOGIES
async def test_under_abort_a_failure_ends_all_but_joins_and_leaves_work(sim, topology):
    sim.join(at=0.1)

    async def main():
        config = Config(topology=topology)
        async with open_elastic_world(on_failure="abort", config=config) as world:
            me = world.comm.members[world.comm.rank].id
            if me == 0:
                world.request_leave()
            while True:
                await world.step(count)
                if sim.now > 1 and me == 2:
                    raise ValueError("on purpose")

    results = await sim.run(5, main)
    assert kinds(results) == [type(None), RemoteError, ValueError, *[RemoteError] * 3]
    assert all("on purpose" in str(each) for each in results[1:])


@TOPOLOGIES
async def test_rebuild_excluding_needs_no_agreement(sim, topology):
    sim.crash(1, at=0.5)

    async def main():
        async with open_world(Config(topology=topology), on_failure="manual") as comm:
            await comm.send("for the parent", 0)
            await trio.sleep(1)
            if comm.rank == 4:
                return None
            rebuilt = rebuild_excluding(comm, [1, 4] if comm.rank else {4: 0, 1: 0})
            assert rebuild_excluding(comm, (4, 1, 1)) is rebuilt
            for wrong in ([comm.rank], [5], [-1]):
                with pytest.raises(ValueError):
                    rebuild_excluding(comm, wrong)
            await rebuilt.send("for the child", 0)
            assert rebuilt.rank or await rebuilt.recv(1) == "for the child"
            return await all_gather_values(rebuilt, comm.rank)

    results = await sim.run(5, main)
    assert [results[rank] for rank in (0, 2, 3)] == [[0, 2, 3]] * 3


# Mistakes


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"min_size": 0}, ValueError),
        ({"min_size": 3, "max_size": 2}, ValueError),
        ({"min_size": 1.5}, TypeError),
        ({"on_failure": "retry"}, ValueError),
        ({"state": [1]}, TypeError),
        ({"state": {"a": object()}}, TypeError),
        ({"config": {}}, TypeError),
    ],
)
async def test_bad_arguments_are_refused(options, error):
    with pytest.raises(error, match=next(iter(options))):
        async with open_elastic_world(**options):
            pass


async def test_more_founders_than_max_size_are_refused(sim):
    assert kinds(await sim.run(3, given(counting, max_size=2))) == [ConfigError] * 3
