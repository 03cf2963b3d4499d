"""One seed, one run."""

import random
import threading

import pytest
import trio
import trio.testing

from nexus_collectives import all_gather_values
from nexus_trio import open_world
from nexus_trio.testing import open_simulation
from support.processes import finish
from support.simulated import simulate, sums


async def print_digests():
    import nexus_collectives as collectives
    import nexus_trio
    from support.simulated import simulate

    async def main(topology):
        config = nexus_trio.Config(topology=topology, stall_timeout=5)
        async with (
            nexus_trio.open_world(config) as comm,
            nexus_trio.serve(comm, {"double": lambda x: 2 * x, "name": str}),
        ):
            for step in range(3):
                await nexus_trio.call(comm, (comm.rank + step) % comm.size, "double", step)
                half = await collectives.split(comm, comm.rank % 2)
                await collectives.all_gather_values(half, {"time": trio.current_time()})
                await collectives.barrier(comm)
                await trio.sleep(1)

    for topology in ("full_mesh", "k_regular:2"):
        for plan in (
            None,
            lambda sim: sim.crash(2, after_frames=9),
            lambda sim: sim.crash(0, silent=True, at=0.5),
            lambda sim: sim.stall(1, 20, at=1.5),
            lambda sim: sim.partition([0, 1], [2, 3, 4], after_frames=40),
            lambda sim: (sim.partition([0], [1, 4], at=0.5), sim.repair(at=3)),
            lambda sim: (sim.link(0, 1, latency=0.01, bandwidth=1e5), sim.drop(1, 2, 4)),
        ):
            sim, results = await simulate(5, main, topology, plan=plan, seed=3)
            print(sim.digest, sim.now, results)


def test_a_seed_gives_the_same_run_whatever_the_hash_seed(processes):
    script = processes.script(print_digests)
    started = [processes.start(script, env={"PYTHONHASHSEED": seed}) for seed in ("1", "2")]
    first, second = map(finish, started)
    assert first.returncode == 0, first.stderr
    assert first.stdout == second.stdout
    assert len({line.split()[0] for line in first.stdout.splitlines()}) == 14


def test_a_seed_gives_the_same_run_whatever_surrounds_it():
    async def main():
        async with open_world() as comm, trio.open_nursery() as nursery:
            pauses = random.Random(comm.rank)

            async def talk(tag):
                for _ in range(5):
                    await all_gather_values(comm, trio.current_time(), tag=tag)
                    await trio.sleep(pauses.random())

            nursery.start_soon(talk, 0)
            nursery.start_soon(talk, 1)

    async def digest():
        return (await simulate(3, main, seed=5))[0].digest

    async def after_another():
        await simulate(2, sums)
        return await digest()

    async def beside_busy_tasks():
        async def fidget():
            while True:
                await trio.lowlevel.checkpoint()
                await trio.lowlevel.checkpoint()
                await trio.sleep(0.5)

        async with trio.open_nursery() as nursery:
            for _ in range(3):
                nursery.start_soon(fidget)
            result = await digest()
            nursery.cancel_scope.cancel()
        return result

    late = trio.testing.MockClock()
    late.jump(1e9 / 3)
    digests = [*map(trio.run, [digest, after_another, beside_busy_tasks])]
    assert {*digests, trio.run(digest, clock=late)} == {digests[0]}


async def test_the_digest_covers_what_was_sent():
    async def main(word):
        async with open_world() as comm:
            await all_gather_values(comm, word)

    assert len({(await simulate(2, main, word))[0].digest for word in ("yes", "not")}) == 2


async def test_different_seeds_give_different_orders_of_arrival():
    async def main():
        async with open_world() as comm:
            if comm.rank:
                return await comm.send(None, 0)
            return tuple([(await comm.recv_any())[0] for _ in range(3)])

    runs = [await simulate(4, main, seed=seed) for seed in range(30)]
    assert len({results[0] for _, results in runs}) == 6
    assert len({sim.digest for sim, _ in runs}) == 30


async def test_a_planted_race_is_found_by_a_sweep_and_replayed():
    async def main():
        """Rank 0 takes for granted that rank 1's word comes before what rank 2 makes of it."""
        async with open_world() as comm:
            if comm.rank == 0:
                return [(await comm.recv_any())[1] for _ in range(2)]
            if comm.rank == 1:
                await comm.send("open", 0)
                return await comm.send("go", 2)
            await comm.recv(1)
            return await comm.send("write", 0)

    def plan(sim):
        sim.link(1, 0, latency=90e-6)

    runs = {seed: await simulate(3, main, plan=plan, seed=seed) for seed in range(40)}
    wrong = [seed for seed, (_, results) in runs.items() if results[0] != ["open", "write"]]
    assert 0 < len(wrong) < 20
    for seed in wrong:
        sim, results = await simulate(3, main, plan=plan, seed=seed)
        assert (sim.digest, results[0]) == (runs[seed][0].digest, ["write", "open"])


# The scheduler rests on trio's private names. These say which assumption a new trio has broken.


def test_trio_has_the_private_names_that_the_scheduler_sets():
    """Setting a name that trio no longer reads would raise nothing."""
    run = trio._core._run

    async def main():
        runner = run.GLOBAL_RUN_CONTEXT.runner
        assert {"clock", "clock_autojump_threshold", "runq", "deadlines"} <= set(dir(runner))

    trio.run(main)
    read = {
        "_ALLOW_DETERMINISTIC_SCHEDULING",
        "_r",
        "shuffle",
        "_autojump",
        "clock_autojump_threshold",
    }
    assert read <= set(run.unrolled_run.__code__.co_names)


async def test_the_seed_alone_orders_tasks_that_wake_together():
    async def main():
        order = []

        async def wake(number):
            await trio.sleep(1)
            order.append(number)

        async with trio.open_nursery() as nursery:
            for number in range(12):
                nursery.start_soon(wake, number)
        return tuple(order)

    orders = [(await simulate(1, main, seed=seed))[1][0] for seed in [*range(10)] * 2]
    assert orders[:10] == orders[10:] and len(set(orders)) == 10


async def test_trio_is_left_as_it_was():
    run = trio._core._run
    before = run._ALLOW_DETERMINISTIC_SCHEDULING, run._r
    with pytest.raises(ValueError):
        await simulate(0, sums)
    assert before == (run._ALLOW_DETERMINISTIC_SCHEDULING, run._r)


async def test_trio_in_another_thread_runs_as_usual_but_cannot_simulate():
    async def elsewhere():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(trio.sleep, 0.001)
            nursery.start_soon(trio.sleep, 0.001)
        with pytest.raises(RuntimeError, match="another simulation is open"):
            await simulate(1, sums)
        done.append(True)

    done = []
    async with open_simulation():
        (thread := threading.Thread(target=trio.run, args=[elsewhere])).start()
        thread.join()
    assert done
