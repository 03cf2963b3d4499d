"""Members of a pool die, join and drain, in the simulator."""

import random
from collections import Counter
from functools import partial

import pytest
import trio

from nexus_elastic import open_pool, open_pool_client
from nexus_trio import Config, NexusError, PeerFailed, QuorumLost, RemoteError
from nexus_trio.testing import Crashed, open_simulation
from support.pools import run_pool, succeed, who
from support.simulated import simulate


class Work:
    """Handlers that count their runs. The task "poison" crashes its worker."""

    def __init__(self):
        self.runs, self.sim = Counter(), None

    def plan(self, sim):
        self.sim = sim

    async def __call__(self, item, seconds=1):
        self.runs[item] += 1
        await trio.sleep(seconds)
        if item == "poison":
            self.sim.crash(who())
            await trio.sleep_forever()
        return item, who()

    @property
    def handlers(self):
        return {"work": self.__call__}


async def test_a_dead_workers_task_runs_again_at_once_and_a_joiner_gets_work():
    async def front(pool):
        assert (await pool.submit("work", "first", 2))[1] == 2
        assert trio.current_time() < 3.01
        return await pool.map("work", range(30)), len(pool.members)

    def plan(sim):
        sim.crash(1, at=1)
        sim.join(at=4)

    results, size = await run_pool(3, (work := Work()).handlers, front, plan=plan)
    assert [item for item, _ in results] == list(range(30)) and size == 3
    assert {worker for _, worker in results} == {0, 2, 3}
    assert work.runs == Counter([*range(30), "first", "first"])


@pytest.mark.parametrize(("size", "deaths"), [(3, 2), (4, 3), (7, 3)])
async def test_a_poisonous_task_fails_alone_and_the_pool_goes_on(size, deaths):
    async def front(pool):
        async def poison():
            with pytest.raises(PeerFailed, match=f"has lost {deaths} worker"):
                await pool.submit("work", "poison", 0.1)

        async with trio.open_nursery() as nursery:
            nursery.start_soon(poison)
            await trio.sleep(0.05)
            for item in range(60 if size == 7 else 0):
                nursery.start_soon(pool.submit, "work", item)
        await pool.map("work", "ab")
        return len(pool.members)

    work = Work()
    assert (
        await run_pool(size, work.handlers, front, plan=work.plan, max_concurrent=4)
        == size - deaths
    )
    assert work.runs["poison"] == deaths


async def test_a_clients_poison_spares_the_last_member():
    async def main():
        if who() < 3:
            async with open_pool(work.handlers) as pool:
                return await trio.sleep(30)
        async with open_pool_client() as pool:
            with pytest.raises(PeerFailed, match="no member left to spare"):
                await pool.submit("work", "poison")
            return (await pool.submit("work", "sound"))[0]

    def plan(sim):
        work.plan(sim)
        sim.join()

    work = Work()
    assert (await succeed(3, main, plan=plan))[3] == "sound"


async def test_workers_that_die_together_and_in_silence_count_as_one_death():
    def plan(sim):
        for rank in range(1, 5):
            sim.crash(rank, at=0.4 + rank / 10, silent=True)

    async def front(pool):
        return (await pool.submit("work", "x", 2))[0]

    assert await run_pool(9, (work := Work()).handlers, front, plan=plan, retries=1) == "x"
    assert work.runs["x"] == 2


async def test_without_retries_no_task_runs_twice():
    async def front(pool):
        with pytest.raises(PeerFailed, match="rank 1"):
            await pool.submit("work", "x", 2)

    work = Work()
    await run_pool(3, work.handlers, front, plan=lambda sim: sim.crash(1, at=1), retries=0)
    assert work.runs["x"] == 1


@pytest.mark.parametrize("how", ["drain", "end", "raise"])
async def test_a_member_that_goes_costs_a_second_run_only_if_it_raises(how):
    async def main():
        async with open_pool(work.handlers, max_concurrent=2, retries=int(how == "raise")) as pool:
            if who() != 1:
                results = await pool.map("work", [(who(), each) for each in range(20)])
                await trio.sleep_until(30)
                return len(results), len(pool.members)
            await trio.sleep(2.5)
            if how == "raise":
                raise KeyError
            if how == "drain":
                pool.drain()
                with pytest.raises(trio.ClosedResourceError, match="draining"):
                    await pool.submit("work", "late")
                await pool.wait_closed()
        return round(trio.current_time())

    work = Work()
    first, leaver, last = (await simulate(3, main))[1]
    assert first == last == (20, 2)
    assert type(leaver) is KeyError if how == "raise" else leaver in (3, 4)
    assert work.runs.total() == 40 + 2 * (how == "raise")


async def test_a_shutdown_finishes_every_members_tasks_on_all_workers():
    async def main():
        async with open_pool(work.handlers) as pool:
            if who() == 1:
                results = await pool.map("work", range(30))
                with pytest.raises(trio.ClosedResourceError, match="shut down"):
                    await pool.submit("work", "late")
                return len(results)
            await trio.sleep(2)
            if who() == 0:
                pool.shutdown()
            await pool.wait_closed()
            return round(trio.current_time())

    work = Work()
    assert await succeed(3, main) == [10, 30, 10]


async def test_a_dead_submitters_tasks_are_cancelled():
    async def main():
        async with open_pool(work.handlers) as pool:
            if who() == 0:
                await pool.map("work", range(9), seconds=1000)
            await trio.sleep(2)
            await pool.submit("work", "next")
            return round(trio.current_time())

    work = Work()
    assert (await succeed(3, main, plan=lambda sim: sim.crash(0, at=1)))[1:] == [3, 3]


async def test_tasks_wait_for_a_first_worker_but_not_for_ever():
    async def main():
        config = Config(timeout=50)
        async with open_pool(work.handlers, max_concurrent=who(), config=config) as pool:
            if who():
                return await trio.sleep(5)
            assert await pool.submit("work", "early") == ("early", 1)
            await trio.sleep_until(20)
            with pytest.raises(QuorumLost, match="for 50 s"):
                await pool.submit("work", "late")
            async with trio.open_nursery() as nursery:
                nursery.start_soon(drain_soon, pool)
                with pytest.raises(RemoteError, match="closing"):
                    await pool.submit("work", "last")
            return round(trio.current_time(), -1)

    async def drain_soon(pool):
        await trio.sleep(0.1)
        pool.drain()

    work = Work()
    assert await succeed(1, main, plan=lambda sim: sim.join(at=10)) == [70, None]


async def test_a_client_follows_the_members_until_none_is_left():
    async def main():
        if who() != 2:
            async with open_pool(work.handlers) as pool:
                return await trio.sleep_until(8 if who() < 2 else 30)
        async with open_pool_client() as pool:
            workers = [worker for _, worker in await pool.map("work", range(25))]
            with pytest.raises(PeerFailed, match="pool is gone"):
                await pool.map("work", range(100, 200))
            return set(workers), round(trio.current_time(), -1)

    def plan(sim):
        sim.join()
        sim.join(at=3)
        sim.crash(1, at=4.5)

    work = Work()
    assert (await succeed(2, main, plan=plan))[2] == ({0, 1, 3}, 30)


@pytest.mark.sim_seeds(10)
async def test_no_mix_of_faults_gives_a_wrong_result_or_a_hang(sim_seed):
    """The faults spare the two front ends and the client, which must get all their results."""
    dice, work = random.Random(sim_seed), Work()
    config = Config(topology=dice.choice(["full_mesh", "k_regular:4"]), stall_timeout=20)
    drains = {rank: dice.uniform(0, 20) for rank in range(7, 12) if dice.random() < 0.5}

    async def submit_all(pool):
        items = [(who(), each) for each in range(300)]
        seconds = [dice.choice([0, 0, 0, 0.001, 0.5]) for _ in items]
        assert [item for item, _ in await pool.map("work", items, seconds)] == items
        await trio.sleep_until(100)
        return "done"

    async def main():
        if who() == 6:
            async with open_pool_client(retries=9) as pool:
                return await submit_all(pool)
        async with open_pool(work.handlers, max_concurrent=2, retries=9, config=config) as pool:
            if who() < 2:
                return await submit_all(pool)
            await trio.sleep_until(drains.get(who(), 100))
            return None

    async with open_simulation(sim_seed, require_faults=False) as sim:
        sim.join()
        for _ in range(4):
            sim.join(at=dice.uniform(0.5, 6))
        for rank in dice.sample(range(2, 6), 3):
            faults = [
                partial(sim.crash, rank, silent=dice.random() < 0.5),
                partial(sim.stall, rank, dice.choice([2, 40])),
                partial(sim.close, 0, rank, "link"),
            ]
            dice.choice(faults)(at=dice.uniform(0.5, 6))
        with trio.fail_after(200):
            results = await sim.run(6, main)
    assert [results[each] for each in (0, 1, 6)] == ["done"] * 3
    assert all(each is None or isinstance(each, Crashed | NexusError) for each in results[2:6])
    assert results[7:] == [None] * 4


async def test_clients_that_go_on_submitting_or_are_stopped_do_not_hold_up_a_drain():
    async def main():
        if who() < 2:
            async with open_pool(work.handlers) as pool:
                if who():
                    await trio.sleep_until(5)
                    pool.drain()
                    await pool.wait_closed()
                    return trio.current_time()
                return await trio.sleep_until(200)
        async with open_pool_client() as pool:
            return sum([(await pool.submit("work", x, 0.3))[1] for x in range(40)][20:])

    def plan(sim):
        for _ in range(5):
            sim.join()
        sim.stall(6, 60, at=2)

    work = Work()
    _, drained_at, *late_tasks = await succeed(2, main, plan=plan)
    assert drained_at < 11 and late_tasks == [0] * 5


@pytest.mark.parametrize("front_end_at", [1.4, 1.5, 1.6])
async def test_a_drain_of_all_members_finishes_the_calls_that_have_been_made(front_end_at):
    async def drain_at(pool, time):
        await trio.sleep_until(time)
        pool.drain()

    async def main():
        async with (
            open_pool(work.handlers, max_concurrent=min(who(), 1)) as pool,
            trio.open_nursery() as nursery,
        ):
            nursery.start_soon(drain_at, pool, 1.5 if who() else front_end_at)
            return None if who() else len(await pool.map("work", range(12)))

    work = Work()
    assert (await succeed(3, main))[0] == 12 == work.runs.total()


async def test_poison_spares_the_last_worker_behind_a_front_end():
    async def main():
        async with open_pool(work.handlers, max_concurrent=min(who(), 1)) as pool:
            if who():
                return await pool.wait_closed()
            with pytest.raises(PeerFailed, match="no member left to spare"):
                await pool.submit("work", "poison")
            result, _ = await pool.submit("work", "sound")
            pool.shutdown()
            return result

    work = Work()
    assert (await succeed(4, main, plan=work.plan))[0] == "sound"


@pytest.mark.sim_seeds(5)
async def test_a_task_that_submits_as_an_exception_ends_its_worker_runs_again(sim_seed):
    async def parent():
        while who() == 1:
            await pools[1].submit("work", "child", 0)
        return who()

    async def main():
        async with open_pool(work.handlers | {"parent": parent}) as pools[who()]:
            if who() == 0:
                return await pools[0].submit("parent")
            await trio.sleep(0.2)
            raise KeyError

    work, pools = Work(), {}
    assert (await simulate(2, main, seed=sim_seed))[1][0] == 0


async def test_the_next_member_takes_the_lead_from_one_that_dies():
    async def main():
        async with open_pool(work.handlers) as pool:
            if leads := await pool.wait_to_lead():
                await pool.map("work", range(9))
                pool.shutdown()
            await pool.wait_closed()
            return leads

    work = Work()
    assert (await succeed(3, main, plan=lambda sim: sim.crash(0, at=1)))[1:] == [True, False]
