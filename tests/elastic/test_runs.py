"""A joiner enters only the run that it belongs to, and a later run forms without the dead."""

import json
import os
import random
import signal
import time
from contextlib import suppress

import numpy as np
import pytest
import trio

from nexus_collectives import all_gather_values
from nexus_elastic import open_elastic_world
from nexus_elastic.training import open_worker
from nexus_trio import (
    CollectiveTimeout,
    Config,
    Evicted,
    PeerFailed,
    QuorumLost,
    RemoteError,
    open_world,
)
from nexus_trio._launcher.exits import Exit, ExitLog, Standing
from nexus_trio._site import SITE
from nexus_trio._startup.messages import Origin, Participant, Previous, RankInfo
from nexus_trio._startup.round import Round
from nexus_trio.testing import Crashed, open_simulation
from support import KEY, wait_until
from support.crew import Crew
from support.hosts import PORT
from support.processes import finish

# In the simulator


def me():
    return SITE.get().kernel.index


async def roll_call(comm, name):
    await trio.sleep(0.1)
    answers = await all_gather_values(comm, [me(), name])
    assert {each for _, each in answers} == {name}
    return [index for index, _ in answers]


async def one_run(name, steps=10, state=None, leaves=False, **options):
    """Returns who took part in each step."""
    state = {"rolls": []} if state is None else state
    async with open_elastic_world(state, **options) as world:
        while len(state["rolls"]) < steps and not leaves:
            roll = await world.step(roll_call, name)
            state["rolls"].append(roll)
    return state["rolls"]


async def two_runs(pause=0):
    first = await one_run("first")
    await trio.sleep(pause)
    return first, await one_run("second")


@pytest.mark.sim_seeds(3)
@pytest.mark.parametrize("victim", range(3))
@pytest.mark.parametrize("when", [0.5, 1.5], ids=["in the first run", "between the runs"])
async def test_a_second_run_forms_after_a_death(sim, victim, when):
    sim.crash(victim, at=when)
    results = await sim.run(3, two_runs, 1)
    assert isinstance(results.pop(victim), Crashed)
    survivors = [rank for rank in range(3) if rank != victim]
    assert [second for _, second in results] == [[survivors] * 10] * 2


async def test_a_second_run_forms_after_a_death_at_any_moment_of_its_start_up():
    async def main():
        await one_run("first", 1)
        await trio.sleep_until(1)
        return await one_run("second", 2)

    for tick in range(12):
        async with open_simulation(tick) as sim:
            sim.crash(1, at=1 + tick * 2e-4)
            results = await sim.run(3, main)
        assert results[0] == results[2] == [[0, 2]] * 2, tick


async def test_those_who_joined_a_run_are_founders_of_the_next(sim):
    sim.crash(0, at=0.3)
    sim.join(at=0.5)
    _, *results = await sim.run(3, two_runs)
    assert [second for _, second in results] == [[[1, 2, 3]] * 10] * 3


async def test_a_world_that_has_grown_begins_its_next_run_whole(sim):
    sim.join(at=0.2)
    sim.join(at=0.5)
    results = await sim.run(1, two_runs)
    assert [second for _, second in results] == [[[0, 1, 2]] * 10] * 3


async def test_a_run_that_has_its_size_waits_only_briefly_for_one_whose_death_nobody_saw(sim):
    sim.join(at=0.2)
    sim.crash(2, silent=True, at=1.5)
    *founders, _ = await sim.run(2, two_runs, 1)
    assert [second for _, second in founders] == [[[0, 1]] * 10] * 2
    assert sim.now < 6


@pytest.mark.parametrize("by", ["the rendezvous", "a member"])
async def test_a_joiner_for_an_earlier_run_is_refused_and_its_next_call_gets_in(sim, by):
    addresses = []

    async def main():
        if me() < 2:
            await one_run("first")
            async with open_elastic_world(state := {"rolls": []}) as world:
                addresses.append(world.address)
                while len(state["rolls"]) < 10:
                    state["rolls"].append(await world.step(roll_call, "second"))
            return state["rolls"]
        config = Config(rendezvous=addresses[0]) if by == "a member" else None
        with pytest.raises(PeerFailed, match="for run 0, but the job has gone on to run 1") as late:
            await one_run("first", config=config)
        assert late.value.kind == "late"
        return await one_run("second", config=config)

    sim.join(at=1.5)
    first, *others = await sim.run(2, main)
    assert others == [first, first]
    assert (first[0], first[-1]) == ([0, 1], [0, 1, 2])


async def test_a_joiner_between_two_runs_cannot_begin_the_first_again(sim):
    sim.crash(1, at=0.5)
    sim.join(at=1.5)
    survivor, _, joiner = await sim.run(2, two_runs, 1)
    assert survivor[1] == [[0]] * 10
    assert isinstance(joiner, PeerFailed)
    assert "it has come for run 0" in str(joiner)


async def test_a_joiner_that_names_a_later_run_waits_for_it_however_long_that_takes(sim):
    config = Config(timeout=0.5)

    async def main():
        if me() < 2:
            await one_run("first", 30, config=config)
        return await one_run("second", run=1, config=config)

    sim.join(at=0.2)
    results = await sim.run(2, main)
    assert [sorted(each[-1]) for each in results] == [[0, 1, 2]] * 3


async def test_a_member_that_leaves_early_waits_for_the_next_run(sim):
    async def main():
        return await one_run("first", leaves=me() == 0), await one_run("second")

    results = await sim.run(3, main)
    assert results[1][0][-1] == [1, 2]
    assert [second for _, second in results] == [[[0, 1, 2]] * 10] * 3


async def test_a_member_that_leaves_comes_back_by_naming_the_run(sim):
    async def main():
        if me() == 0:
            await one_run("only", leaves=True)
            await trio.sleep(0.5)
        return await one_run("only", run=0)

    first, *others = await sim.run(3, main)
    assert others == [first, first]
    assert (first[2], first[-1]) == ([1, 2], [1, 2, 0])


@pytest.mark.parametrize("same_state", [True, False])
async def test_an_evicted_member_tries_its_run_again_only_with_the_same_state(sim, same_state):
    config = Config(stall_timeout=1)

    async def main():
        state = {"rolls": []}
        try:
            first = await one_run("first", 50, state, config=config)
        except Evicted:
            first = await one_run("first", 50, state, config=config) if same_state else None
        return first, await one_run("second", config=config)

    sim.stall(2, 3, at=0.5)
    (first, second), _, (again, last) = await sim.run(3, main)
    assert (again, first[-1]) == ((first, [0, 1, 2]) if same_state else (None, [0, 1]))
    assert second == last == [[0, 1, 2]] * 10


@pytest.mark.parametrize("victim", [0, 1])
async def test_a_founder_that_has_passed_over_a_run_takes_the_state_of_those_who_did_it(
    sim, victim
):
    async def main():
        state = {"steps": 0}
        for run in [1] if sim.now else [0, 1]:
            async with open_elastic_world(state, run=run) as world:
                first = world.epoch, await all_gather_values(world.comm, state["steps"])
                while state["steps"] < 5 * (run + 1):
                    await world.step(roll_call, "any")
                    state["steps"] += 1
            await trio.sleep_until(10)
        return first, state["steps"]

    sim.restart(victim, at=8)
    results = await sim.run(3, main)
    del results[victim]
    assert results == [((0, [5, 5, 5]), 10)] * 3


async def test_an_evicted_worker_tries_its_run_again_with_the_same_model_and_dataset(sim):
    async def main():
        model, data, sizes = Model(), np.zeros(100), []
        options = {"batch_size": 1, "config": Config(stall_timeout=1), "prefetch": 0}
        for _ in range(2):
            with suppress(Evicted):
                async with open_worker(model, model, data, **options) as worker:
                    sizes.append(worker.comm.size)
                    while await worker.next_plan():
                        while await worker.next_batch():
                            await trio.sleep(0.1)
                            await worker.step(0.0)
                    return sizes, (await worker.finish()).samples
        return None

    class Model:
        def __init__(self):
            self.params, self.grads = {"w": np.zeros(1)}, {"w": np.zeros(1)}
            self.step, self.state_dict, self.load_state_dict = lambda: None, dict, len

    sim.stall(2, 3, at=0.5)
    assert await sim.run(3, main) == [([3], 100), ([3], 100), ([3, 3], 100)]


async def test_a_founder_that_has_lost_its_quorum_does_not_begin_the_run_again_alone(sim):
    """Rank 0 hosts the rendezvous, so the partition keeps the others' beacons from it."""
    config = Config(rendezvous="sim://10.0.0.1:7", unreachable_timeout=1, timeout=5)

    async def main():
        state = {"rolls": []}
        try:
            return await one_run("only", 100, state, config=config)
        except QuorumLost:
            return await one_run("only", 100, state, config=config)

    sim.join(at=0.1)
    sim.join(at=0.1)
    sim.partition([0], [1, 2], at=2)
    founder, *others = await sim.run(1, main)
    assert isinstance(founder, CollectiveTimeout)
    assert [sorted(each[-1]) for each in others] == [[1, 2]] * 2


@pytest.mark.sim_seeds(10)
async def test_runs_stay_apart_whenever_processes_die_and_join(sim_seed):
    async def main():
        rolls = {}
        for run in range(3):
            with suppress(PeerFailed):  # Only a joiner's run can be over.
                rolls[run] = await one_run(run, 3)
                await trio.sleep(dice.choice([0, 0.1]))
        return rolls

    dice = random.Random(sim_seed)
    victims = dice.sample(range(4), 2)
    async with open_simulation(sim_seed, require_faults=False) as sim:
        for victim in victims:
            sim.crash(victim, at=dice.uniform(0.01, 1.2))
            sim.join(at=dice.uniform(0.01, 0.8))
        results = [each for each in await sim.run(4, main) if not isinstance(each, Crashed)]
    founder = results[0]
    assert (list(founder), results[1]) == ([0, 1, 2], founder)
    assert all(each.items() <= founder.items() for each in results)


async def test_a_fixed_world_after_a_death_is_refused_at_once(sim):
    async def main():
        await one_run("first")
        async with open_world():
            pass

    sim.crash(1, at=0.5)
    results = await sim.run(3, main)
    assert [type(each) for each in results] == [PeerFailed, Crashed, PeerFailed]
    assert sim.now < 2


@pytest.mark.parametrize(("run", "error"), [(-1, ValueError), (1.0, TypeError)])
async def test_a_bad_run_is_refused(run, error):
    with pytest.raises(error, match="run must be"):
        await one_run("none", run=run)


@pytest.mark.parametrize(
    ("run", "epochs", "needs_state"),
    [
        pytest.param(0, [None, None, None], [], id="the first run"),
        pytest.param(1, [None, None, None], [], id="a first run that was named"),
        pytest.param(1, ["012", "012", "012"], [], id="a later run"),
        pytest.param(1, [None, "12", "12"], [0], id="one has skipped a run"),
        pytest.param(1, ["012", "12", "12"], [0], id="one has left early"),
        pytest.param(0, ["120", "120", "120"], [0, 2], id="a retry"),
        pytest.param(0, [None, "012", "2"], [0, 1], id="a retry from different epochs"),
    ],
)
def test_founders_whose_state_may_be_stale_are_to_take_it(run, epochs, needs_state):
    """`epochs` has the members of each process's last epoch in run 0, by seniority."""
    round_ = Round(3, False, {}, (), lambda: None)
    for rank, epoch in enumerate(epochs):
        previous, token = None, str(rank).encode()
        if epoch is not None:
            members = [Participant(e.encode(), "", int(e), i) for i, e in enumerate(epoch)]
            previous = Previous(0, Origin(b"", 0, False), 3 - len(epoch), token, members)
        info = RankInfo(
            rank, 3, "", rank, "", 0, 1, "", True, token, {}, run=run, previous=previous
        )
        round_.admit(info, None, "")
    assert len(round_.infos) == 3
    assert sorted(info.rank for info in round_.infos if info.needs_state) == needs_state


# With real processes


async def fit_twice(deaths, catches=False, until_size=0):
    """Two runs with opposite targets. `deaths` says which `RANK` dies in which."""
    import json

    from nexus_elastic.training import open_worker

    class Model:
        def __init__(self):
            self.params, self.grads = {"w": np.zeros(1)}, {"w": np.zeros(1)}

        def step(self):
            self.params["w"] -= self.grads["w"]

        def state_dict(self):
            return {}

        def load_state_dict(self, state):
            pass

    async def fit(run, target):
        model, data = Model(), np.full(8, target)
        epochs = 10**6 if until_size and deaths.get("waits") == run else 2
        async with open_worker(model, model, data, batch_size=2, epochs=epochs) as worker:
            has_shrunk = Config().rank is None
            while await worker.next_plan():
                while batch := await worker.next_batch():
                    if deaths.get(Config().rank) == run:
                        signal.raise_signal(signal.SIGKILL)
                    model.grads["w"] = model.params["w"] - batch.data.mean()
                    await worker.step(0.0)
                    has_shrunk |= worker.comm.size < Config().size
                    if epochs > 2:
                        await trio.sleep(0.01)
                        is_whole = has_shrunk and worker.comm.size == until_size
                        if is_whole and (until_size > 1 or os.path.exists("stop")):
                            worker.request_stop()
            weight = (await worker.finish()).params["w"][0]
            print(json.dumps({"run": run, "weight": weight, "size": worker.comm.size}), flush=True)

    for run, target in enumerate([1.0, -1.0]):
        try:
            await fit(run, target)
        except PeerFailed:
            if not catches:
                raise


def outcomes(*outputs):
    lines = [line[line.index("{") :] for each in outputs for line in each.splitlines()]
    return sorted(tuple(json.loads(line).values()) for line in lines)


@pytest.mark.parametrize("victim", [0, 1])
def test_min_lets_a_second_run_form_after_a_death(processes, victim):
    job = processes.check(3, fit_twice, {victim: 0}, options=["--min=2"])
    assert outcomes(job.stdout) == [(0, 1, 2)] * 2 + [(1, -1, 2)] * 2


def test_a_second_run_forms_after_a_death_on_another_host(processes, free_address):
    where = ["--min=3", "--hosts=2", f"--rendezvous={free_address}"]
    launchers = [
        processes.start_job(2, fit_twice, {3: 0}, options=[*where, f"--host-rank={host}"])
        for host in range(2)
    ]
    jobs = list(map(finish, launchers))
    assert [each.returncode for each in jobs] == [0, 0], jobs[0].stderr + jobs[1].stderr
    assert outcomes(*(each.stdout for each in jobs)) == [(0, 1, 3)] * 3 + [(1, -1, 3)] * 3


def test_a_replacement_in_the_first_run_takes_part_in_the_second(processes):
    job = processes.check(2, fit_twice, {0: 0, "waits": 0}, False, 2, options=["--respawn"])
    assert outcomes(job.stdout) == [(0, 1, 2)] * 2 + [(1, -1, 2)] * 2


def test_a_replacement_that_has_missed_its_run_neither_joins_the_next_nor_fails_the_job(processes):
    job = processes.start_job(2, fit_twice, {1: 1, "waits": 1}, False, 1, options=["--respawn"])
    said = ""
    while "it is not replaced" not in said:
        said += (line := job.stderr.readline())
        assert line, said
    (processes.folder / "stop").touch()
    result = finish(job)
    assert (result.returncode, said.count("Starting a replacement")) == (0, 1)
    assert outcomes(result.stdout) == [(0, 1, 2)] * 2 + [(1, -1, 1)]


def test_a_replacement_that_goes_on_to_its_next_call_joins_the_second_run(processes):
    job = processes.check(2, fit_twice, {1: 1, "waits": 1}, True, 2, options=["--respawn"])
    assert outcomes(job.stdout) == [(0, 1, 2)] * 2 + [(1, -1, 2)] * 2


def test_a_replacement_gets_past_an_earlier_call_of_train_with_its_true_result(processes):
    """The second run's target is what the first has learnt, as a student's is its teacher."""

    async def main():
        from nexus_elastic.training import train

        class Model:
            def __init__(self):
                self.params, self.grads = {"w": np.zeros(1)}, {"w": np.zeros(1)}
                self.state_dict, self.load_state_dict = dict, len

            def step(self):
                self.params["w"] -= self.grads["w"]

        def loss(model, data):
            model.grads["w"] = model.params["w"] - data.mean()
            return 0.0

        def die(worker, outcome):
            if Config().rank == 1:
                signal.raise_signal(signal.SIGKILL)

        teacher, student = Model(), Model()
        first = await train(teacher, teacher, np.full(8, 7.0), loss, batch_size=2)
        data = np.full(8, -teacher.params["w"][0])
        await train(student, student, data, loss, batch_size=2, epochs=3, min_size=2, on_step=die)
        print(first.complete, first.samples, *first.params["w"], *student.params["w"])

    job = processes.check(2, main, options=["--respawn", "--no-prefix"])
    assert job.stdout.splitlines() == ["True 8 7.0 -7.0"] * 2


@pytest.mark.parametrize("victim", [0, 2])
def test_a_second_run_forms_after_a_death_without_a_launcher(processes, free_address, victim):
    crew = Crew(processes, free_address, size=3)
    hands = [crew.start([fit_twice, {victim: 0}], rank=rank) for rank in range(3)]
    assert hands.pop(victim).wait() == -signal.SIGKILL
    assert [each.wait() for each in hands] == [0, 0], hands[0].stderr
    assert outcomes(*(each.stdout for each in hands)) == [(0, 1, 2)] * 2 + [(1, -1, 2)] * 2


def test_a_restarted_founder_does_not_begin_a_run_that_is_over(processes, free_address):
    crew = Crew(processes, free_address, size=2)
    program = [fit_twice, {0: 1, "waits": 1}, False, 1]
    founder, survivor = (crew.start(program, rank=rank) for rank in range(2))
    assert founder.wait() == -signal.SIGKILL
    again = crew.start(program, rank=0)
    assert (again.wait(), again.stdout) == (1, "")
    assert "it has come for run 0, but the job has gone on to run 1" in again.stderr
    (processes.folder / "stop").touch()
    assert (survivor.wait(), outcomes(survivor.stdout)) == (0, [(0, 1, 2), (1, -1, 1)])


async def two_roll_calls(victim, then="go on"):
    """The process that has `victim` for its `RANK` dies after the first, unless one has before."""
    import json

    from nexus_elastic import open_elastic_world

    for run in range(2):
        try:
            async with open_elastic_world(min_size=3 if then == "wait" else 1) as world:
                await world.boundary()
                print(json.dumps({"run": run, "size": world.comm.size}), flush=True)
        except PeerFailed as error:
            if then != "wait" or error.kind != "late":
                raise
        if Config().rank == victim and run == (then == "end") and not os.path.exists("died"):
            open("died", "w").close()
            signal.raise_signal(signal.SIGKILL)


@pytest.mark.parametrize("victim", [0, 1])
def test_a_later_run_forms_without_a_member_that_has_come_back_late(hosts, processes, victim):
    """On a host of its own, rank 0 alone can listen at the rendezvous."""
    places = hosts.add(3)
    crew = Crew(processes, f"{places[0].address}:{PORT}", size=3, timeout=30)

    def start(rank):
        return crew.start([two_roll_calls, victim], rank=rank, under=places[rank].under)

    hands = list(map(start, range(3)))
    assert hands.pop(victim).wait() == -signal.SIGKILL
    again = start(victim)
    assert (again.wait(), "it has come for run 0" in again.stderr) == (1, True)
    assert [each.wait() for each in hands] == [0, 0], hands[0].stderr
    assert outcomes(*(each.stdout for each in hands)) == [(0, 3)] * 2 + [(1, 2)] * 2


@pytest.mark.parametrize("victim", [0, 1])
def test_a_rank_that_dies_between_two_runs_is_replaced(processes, victim):
    job = processes.check(3, two_roll_calls, victim, "wait", options=["--respawn"])
    assert outcomes(job.stdout) == [(0, 3)] * 3 + [(1, 3)] * 3


def test_a_replacement_does_not_hide_a_death_after_the_last_run(processes):
    job = processes.job(3, two_roll_calls, 0, "end", options=["--respawn"])
    assert job.returncode == 128 + signal.SIGKILL
    assert "the job failed, first on rank 0" in job.stderr


def test_one_who_joined_by_a_member_finds_the_next_run(processes, free_address):
    async def main():
        from support import crew

        await crew.work()
        await crew.work()

    crew = Crew(processes, free_address)
    founders = crew.found(2, [main])
    joiner = crew.join([main], rendezvous=founders[1].address)
    founders[0].signal(signal.SIGUSR1)
    joiner.wait_for("address", lambda _: len(joiner.said("address")) == 2)
    before = len(joiner.steps)
    wait_until(lambda: any(len(step["pids"]) == 3 for step in joiner.steps[before:]), 60)


def test_a_lone_founder_keeps_its_port_from_run_to_run(processes, free_address):
    async def main():
        from nexus_elastic import open_elastic_world

        for _ in range(2):
            async with open_elastic_world(min_size=2) as world:
                await world.boundary()
            if Config().listen:
                time.sleep(0.2)  # The joiner is the first to look for the next run.

    crew = Crew(processes, "")
    hands = [crew.start([main], **{where: free_address}) for where in ("listen", "rendezvous")]
    assert [(each.wait(), each.stderr) for each in hands] == [(0, "")] * 2


def test_a_rendezvous_serves_one_job_after_another(processes, free_address):
    command = ["-m", "nexus_trio", "rendezvous", "-n", 2, free_address]
    assert "listening" in processes.start(*command, env={"NEXUS_TRIO_KEY": KEY}).stdout.readline()
    crew = Crew(processes, free_address, size=2)
    for _ in range(2):
        hands = [crew.start([fit_twice, {}], rank=rank) for rank in range(2)]
        assert [(each.wait(), each.stderr) for each in hands] == [(0, "")] * 2
        assert outcomes(*(each.stdout for each in hands)) == [(0, 1, 2)] * 2 + [(1, -1, 2)] * 2


def test_a_second_run_is_refused_if_a_member_has_finished_without_it(processes):
    async def main():
        from nexus_elastic import open_elastic_world

        for _ in range(1 + Config().rank):
            async with open_elastic_world():
                pass

    job = processes.job(2, main)
    assert (job.returncode, "rank 0 exited with code 0 before" in job.stderr) == (1, True)


async def test_blame_goes_by_the_launchers_numbers_when_the_ranks_have_moved_up(sim):
    async def main():
        await one_run("first")
        with pytest.raises((ValueError, RemoteError)):
            await fail_on_2()
        await trio.sleep(1)  # The simulation ends with its last process.

    async def fail_on_2():
        async with open_elastic_world(on_failure="abort") as world:
            await world.boundary()
            if me() == 2:
                raise ValueError
            await trio.sleep_forever()

    sim.crash(0, at=0.5)
    await sim.run(4, main)
    assert sim._job._rendezvous.blames == {1: 2, 2: 2, 3: 2}


def test_a_replacement_that_was_left_behind_is_no_survivor():
    exit_log = ExitLog(2, 1, 9)
    exit_log.record(Exit(1, "the first to die", "", -9, "replaced"), 0)
    fate = exit_log.judge(1, Standing("running", behind=True), outsider=True, ending=False)
    exit_log.record(Exit(1, "its replacement", "", 1, fate, outsider=True), 0)
    assert not exit_log.has_failed
    exit_log.record(Exit(0, "the last member", "", -9, "failed"), 0)
    assert exit_log.has_failed


def test_a_restarted_launcher_whose_ranks_were_all_left_behind_has_failed():
    exit_log = ExitLog(2, 1, 9)
    exit_log.lose_touch([])
    exit_log.record(Exit(1, "its rank", "", 1, "replaced"), 0)
    exit_log.record(Exit(1, "the replacement", "", 1, "behind", outsider=True), 0)
    exit_log.close()
    assert (exit_log.has_failed, exit_log.first_cause({}).name) == (True, "its rank")
