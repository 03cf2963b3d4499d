import contextvars
import math

import numpy as np
import pytest
import trio

from nexus_trio import Config, Evicted, NexusError, PeerFailed, open_world
from nexus_trio._site import SITE
from nexus_trio.testing import Crashed, open_simulation
from support.simulated import simulate, sums


def failures(results):
    return [(each.kind, each.ranks) for each in results if isinstance(each, PeerFailed)]


async def count_to_five(heard):
    """Rank 0 sends five frames to rank 1, which notes what arrives."""
    async with open_world(on_failure="manual") as comm:
        for number in range(1, 6):
            if comm.rank == 0:
                await comm.send(number, 1)
            elif comm.rank == 1:
                heard.append(await comm.recv(0))


async def test_without_faults_each_rank_gives_its_result():
    sim, results = await simulate(4, sums)
    assert results == [4] * 4
    assert 3 < sim.now < 3.1


# Crashes


async def test_a_crash_is_noticed_at_once():
    sim, results = await simulate(4, sums, plan=lambda sim: sim.crash(2, at=1.5))
    assert isinstance(results[2], Crashed)
    assert "rank 2" in str(results[2]) and "1.500000 s" in str(results[2])
    assert failures(results) == [("exited", (2,))] * 3
    assert 1.5 < sim.now < 1.6


async def test_a_silent_crash_is_noticed_after_the_unreachable_timeout():
    config = Config(unreachable_timeout=1)
    sim, results = await simulate(3, sums, config, plan=lambda s: s.crash(2, silent=True, at=0.5))
    assert failures(results) == [("unreachable", (2,))] * 2
    assert 1.4 <= sim.now < 1.8


async def test_a_crashed_rank_sends_no_goodbye_and_runs_no_finally_during_the_job():
    events = []

    async def main():
        async with open_world(on_failure="manual") as comm:
            if comm.rank == 0:
                with pytest.raises(PeerFailed, match="killed, or it crashed"):
                    await comm.recv(1)
                await trio.sleep(100)
                events.append("survivor ends")
                return
            try:
                await trio.sleep(2)
                events.append("woke")
            finally:
                events.append("finally")
                with trio.CancelScope(shield=True):
                    await comm.send("goodbye", 0)

    _, results = await simulate(2, main, plan=lambda sim: sim.crash(1, at=1))
    assert events == ["survivor ends", "finally"]
    assert results[0] is None and isinstance(results[1], Crashed)


@pytest.mark.parametrize("seed", range(5))
async def test_a_crash_stops_the_tasks_that_were_about_to_run(seed):
    steps = []

    async def main():
        async def step():
            await trio.sleep_until(1)
            steps.append("step")
            if len(steps) == 1:
                sim.crash(0)

        async with trio.open_nursery() as nursery:
            for _ in range(5):
                nursery.start_soon(step)

    async with open_simulation(seed) as sim:
        (result,) = await sim.run(1, main)
    assert isinstance(result, Crashed) and steps == ["step"]


async def test_a_rank_that_is_crashed_at_the_start_runs_nothing():
    started = []

    async def main():
        started.append(True)
        return await sums()

    _, results = await simulate(3, main, plan=lambda sim: sim.crash(1))
    assert len(started) == 2
    assert all("rank 1 was killed before the world had formed" in str(results[r]) for r in (0, 2))


@pytest.mark.parametrize("count", range(5))
async def test_a_crash_after_frames_lets_exactly_those_out(count):
    heard = []
    _, results = await simulate(
        2, count_to_five, heard, plan=lambda sim: sim.crash(0, after_frames=count)
    )
    assert heard == list(range(1, count + 1))
    assert failures(results) == [("exited", (0,))]


async def test_heartbeats_are_not_counted_as_frames():
    async def main():
        async with open_world() as comm:
            await trio.sleep(60)
            await comm.sendrecv(1, 1 - comm.rank, 1 - comm.rank)

    sim, _ = await simulate(2, main, plan=lambda sim: sim.crash(0, after_frames=1))
    assert sim.now > 60


async def test_every_rank_may_crash():
    _, results = await simulate(2, sums, plan=lambda s: [s.crash(r, at=1) for r in range(2)])
    assert [type(each) for each in results] == [Crashed, Crashed]


# Stalls


async def test_a_short_stall_only_delays_the_job():
    sim, results = await simulate(3, sums, plan=lambda sim: sim.stall(1, 50, at=0.5))
    assert results == [3] * 3
    assert 52.5 < sim.now < 52.6


async def test_a_long_stall_is_a_failure():
    config = Config(stall_timeout=20)
    _, results = await simulate(3, sums, config, plan=lambda sim: sim.stall(1, 50, at=0.5))
    assert failures(results) == [("stalled", (1,))] * 2
    assert isinstance(results[1], Evicted)


async def test_stalls_that_overlap_end_with_the_last():
    async def main():
        await trio.sleep(2)
        return trio.current_time()

    def plan(sim):
        sim.stall(0, 10, at=1)
        sim.stall(0, 1, at=3)

    assert (await simulate(1, main, plan=plan))[1] == [11]


async def test_a_rank_that_crashes_while_stalled_does_not_wake():
    woke = []

    async def main():
        await trio.sleep(2)
        woke.append(trio.current_time())
        await trio.sleep(20)

    def plan(sim):
        sim.stall(0, 5, at=1)
        sim.crash(0, at=3)

    await simulate(2, main, plan=plan)
    assert woke == [2]


async def test_a_stall_after_frames_holds_up_the_later_ones():
    heard = []

    async def look(seconds):
        await trio.sleep(seconds)
        assert heard == [1, 2]

    async with open_simulation() as sim, trio.open_nursery() as nursery:
        sim.stall(0, 10, after_frames=2)
        nursery.start_soon(look, 9)
        await sim.run(2, count_to_five, heard)
    assert heard == [1, 2, 3, 4, 5]


# The network


async def test_a_partition_that_is_repaired_in_time_loses_nothing():
    def plan(sim):
        sim.partition([0], [1, 2], at=0.5)
        sim.repair(at=5)

    sim, results = await simulate(3, sums, plan=plan)
    assert results == [3] * 3
    assert 7 < sim.now < 7.1


async def test_each_side_of_a_lasting_partition_loses_the_other():
    async def main():
        async with open_world(on_failure="manual") as comm:
            await trio.sleep(20)
            lost = []
            for rank in range(comm.size):
                try:
                    await comm.sendrecv(0, rank, rank)
                except PeerFailed as error:
                    lost.append((error.kind, *error.ranks))
            return lost

    def plan(sim):
        sim.partition([0], [1, 2], at=1)
        sim.repair(at=15)  # Too late.

    _, results = await simulate(3, main, plan=plan)
    assert results == [[("unreachable", 1), ("unreachable", 2)], *[[("unreachable", 0)]] * 2]


async def test_a_partition_counts_the_frames_of_all_ranks():
    async def main():
        async with open_world() as comm:
            for _ in range(4):
                await trio.sleep(1)
                await comm.sendrecv(0, 1 - comm.rank, 1 - comm.rank)
                times.append(round(trio.current_time()))

    def plan(sim):
        sim.partition([0], [1], after_frames=5)
        sim.repair(at=8)

    times = []
    await simulate(2, main, plan=plan)
    assert times == [1, 1, 2, 2, 8, 8, 9, 9]


@pytest.mark.parametrize("nth", [1, 3, 5])
async def test_a_dropped_frame_breaks_the_link_after_those_before_it(nth):
    heard = []
    _, results = await simulate(2, count_to_five, heard, plan=lambda sim: sim.drop(0, 1, nth))
    assert heard == list(range(1, nth))
    assert isinstance(results[1], PeerFailed | Evicted) and "link broke" in str(results[1])


async def crossing_times(nbytes):
    """How long an array takes to reach each of two ranks, sent at 10 s and at 20 s."""
    async with open_world() as comm:
        for sender, start in enumerate([10, 20]):
            await trio.sleep_until(start)
            if comm.rank == sender:
                await comm.send(np.zeros(nbytes, np.uint8), 1 - sender)
            else:
                await comm.recv(sender)
                took = trio.current_time() - start
        return took


async def test_latency_applies_in_one_direction():
    _, (back, there) = await simulate(2, crossing_times, 1, plan=lambda s: s.link(0, 1, latency=1))
    assert 1 <= there <= 1.5
    assert back < 0.001


async def test_bandwidth_applies_from_its_moment():
    def plan(sim):
        sim.link(0, 1, bandwidth=1e6)
        sim.link(1, 0, bandwidth=1e3)
        sim.link(1, 0, bandwidth=math.inf, at=15)

    _, (back, there) = await simulate(2, crossing_times, 4_000_000, plan=plan)
    assert there == pytest.approx(4, rel=0.01)
    assert back < 0.001


# Joiners


async def test_joiners_follow_the_ranks_in_the_order_of_the_calls():
    async def main():
        began = trio.current_time()
        await trio.sleep(10)
        return began

    def plan(sim):
        sim.join(at=3)
        sim.join(at=2)
        sim.join(at=1)
        sim.crash(4, at=5)

    _, results = await simulate(2, main, plan=plan)
    assert results[:4] == [0, 0, 3, 2] and isinstance(results[4], Crashed)


async def test_a_joiner_takes_nothing_from_the_rank_whose_frame_started_it():
    variable = contextvars.ContextVar("variable")
    variable.set("the test's")
    seen = []

    async def main():
        seen.append((variable.get(), round(trio.current_time())))
        variable.set("a rank's")
        if len(seen) <= 2:
            await count_to_five([])

    def plan(sim):
        sim.stall(0, 10, after_frames=1)
        sim.join(after_frames=1)

    await simulate(2, main, plan=plan)
    assert seen == [("the test's", 0)] * 3


# Mistakes

UNFIRED = {
    "crash(1) at 100 s": lambda sim: sim.crash(1, at=100),
    "crash(1) after 1000 frames": lambda sim: sim.crash(1, after_frames=1000),
    "stall(0, 1.0) at 1.0001 s": lambda sim: (sim.crash(0, at=1), sim.stall(0, 1, at=1.0001)),
    "partition([0], [1]) at 100 s": lambda sim: sim.partition([0], [1], at=100),
    "repair() at 1 s": lambda sim: sim.repair(at=1),
    "join() at 100 s": lambda sim: sim.join(at=100),
    "drop(0, 1, 1000)": lambda sim: sim.drop(0, 1, 1000),
    "link(0, 1) at 100 s": lambda sim: sim.link(0, 1, latency=1, at=100),
}


@pytest.mark.parametrize("text", UNFIRED)
async def test_a_fault_that_never_fired_is_an_error_unless_that_is_allowed(text):
    plan = UNFIRED[text]
    with pytest.raises(NexusError) as caught:
        await simulate(2, sums, plan=plan)
    assert str(caught.value).startswith(f"{text} never fired")
    await simulate(2, sums, plan=plan, require_faults=False)


@pytest.mark.parametrize(
    ("plan", "kind", "text"),
    [
        (lambda sim: sim.crash(-1), ValueError, "rank must be 0 or more"),
        (lambda sim: sim.crash("1"), TypeError, "rank must be an int"),
        (lambda sim: sim.crash(2), ValueError, "crash.2. names a rank that does not exist"),
        (lambda sim: sim.crash(0, at=-1), ValueError, "at must be finite and not negative"),
        (lambda sim: sim.crash(0, at=math.nan), ValueError, "at must be finite"),
        (lambda sim: sim.crash(0, at="1"), TypeError, "at must be a number"),
        (lambda sim: sim.crash(0, at=1, after_frames=1), ValueError, "not both"),
        (lambda sim: sim.crash(0, after_frames=1.5), TypeError, "after_frames must be an int"),
        (lambda sim: sim.crash(0, after_frames=-1), ValueError, "after_frames must be 0 or more"),
        (lambda sim: sim.stall(0, math.inf), ValueError, "seconds must be finite"),
        (lambda sim: sim.stall(0, True), TypeError, "seconds must be a number"),
        (lambda sim: sim.stall(2, 1), ValueError, "does not exist"),
        (lambda sim: sim.partition(0, [1]), TypeError, "ranks must be a list"),
        (lambda sim: sim.partition([0], []), ValueError, "other_ranks is empty"),
        (lambda sim: sim.partition([0, 1], [1]), ValueError, "rank 1 cannot be on both sides"),
        (lambda sim: sim.partition([0], [2]), ValueError, "does not exist"),
        (lambda sim: sim.repair(at=-1), ValueError, "at must be"),
        (lambda sim: sim.join(at=1, after_frames=1), ValueError, "not both"),
        (lambda sim: sim.close(0, 1, "wire"), ValueError, "connection must be"),
        (lambda sim: sim.restart(3), ValueError, "does not exist"),
        (lambda sim: sim.drop(0, 0, 1), ValueError, "different ranks"),
        (lambda sim: sim.drop(0, 1, 0), ValueError, "nth must be 1 or more"),
        (lambda sim: sim.drop(0, 2, 1), ValueError, "does not exist"),
        (lambda sim: sim.link(0, 1), ValueError, "give latency, bandwidth or both"),
        (lambda sim: sim.link(0, 1, latency=-1), ValueError, "latency must be"),
        (lambda sim: sim.link(0, 1, bandwidth=0), ValueError, "use partition"),
        (lambda sim: sim.link(0, 1, bandwidth=""), TypeError, "bandwidth must be a number"),
        (lambda sim: sim.link(2, 1, latency=1), ValueError, "does not exist"),
    ],
)
async def test_a_fault_with_a_bad_argument_is_refused(plan, kind, text):
    with pytest.raises(kind, match=text):
        await simulate(2, sums, plan=plan)


@pytest.mark.parametrize(
    ("connection", "reset", "words"),
    [
        ("lifeline", False, "a proxy on the way"),
        ("lifeline", True, "lifeline broke (ConnectionResetError"),
        ("link", False, "link broke (EOFError"),
        ("link", True, "link broke (ConnectionResetError"),
    ],
)
async def test_one_connection_closes_between_two_live_ranks(sim, connection, reset, words):
    async def main():
        async with open_world(on_failure="manual") as comm:
            await trio.sleep(3)
            with pytest.raises((PeerFailed, Evicted)) as caught:
                await comm.recv(1 - comm.rank)
            return words in str(caught.value)

    sim.close(0, 1, connection, reset=reset, at=1)
    assert await sim.run(2, main) == [True, True]


async def test_a_restarted_rank_has_its_host_and_its_rank(sim):
    async def main():
        site = SITE.get()
        await trio.sleep(2)
        return site.host, site.adapt(Config()).rank, sim.now

    sim.restart(1, at=1)
    first, crashed, again = await sim.run(2, main, hosts=["a", "b"])
    assert (first, type(crashed), again) == (("a", 0, 2), Crashed, ("b", 1, 3))


async def test_a_fault_after_the_job_is_refused():
    async with open_simulation() as sim:
        await sim.run(1, sums)
        for ask in (lambda: sim.crash(0), lambda: sim.drop(0, 1, 1), sim.join):
            with pytest.raises(RuntimeError, match="the job has ended"):
                ask()
