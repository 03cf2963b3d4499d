"""`drain`, `save`, `stop` and `run --join`."""

# ruff: noqa: F821 (The ranks' functions see the prelude of processes.py.)

import json
import os
import signal
from pathlib import Path

import numpy as np
import pytest
import torch

from support.hosts import PORT
from support.models import plain_loop
from support.operating import hang, train_on, trains_on, verdict_is
from support.processes import finish


def pids(status):
    return [rank["pid"] for rank in status["ranks"]]


def check_says_only_drained(stderr):
    lines = [line for line in stderr.splitlines() if "this rank ends early" not in line]
    assert lines and all("an operator has drained it" in line for line in lines), stderr


def test_a_run_that_is_drained_joined_saved_and_stopped_ends_on_the_weights_of_one_process(
    processes, operator
):
    async def main(epochs):
        from nexus_elastic.training import Sync, train
        from support.models import SGD, linear, points, squared_error

        def loss(model, batch):
            time.sleep(0.02 * (epochs > 1000))
            return squared_error(model, batch)

        model, options = linear(), {"batch_size": 4, "policy": Sync(12), "save_path": "saved"}
        result = await train(model, SGD(model), points(2400), loss, epochs=epochs, **options)
        print(result.complete, [each.tolist() for each in model.params.values()])

    job = processes.start_job(3, main, 10**6, options=["--no-prefix", "--respawn"])
    first = operator.status_when(trains_on(3))
    assert f"rank 0 (host {first['ranks'][0]['host']}, pid {pids(first)[0]}) has left, and 2" in (
        operator.say("drain", "0")
    )
    assert "there is no rank 2" in operator.refusal("drain", "2")
    command = operator.say("status").partition("Add workers: nexus-trio ")[2].split()[:3]
    guest = operator.start(*command, "-n2", processes.script(main, 10**6))
    before = operator.status_when(trains_on(4))
    assert pids(before)[:2] == pids(first)[1:]
    saved = Path(operator.say("save").split()[1])
    assert int(saved.stem.partition("-")[2]) > before["training"]["samples"]
    last = Path(operator.say("stop").removeprefix("The run has stopped. Saved ").split()[0])
    assert last == max(saved.parent.glob("*.safetensors"))
    ended, joined = finish(job), finish(guest)
    assert (ended.returncode, joined.returncode) == (0, 0)
    check_says_only_drained(ended.stderr)
    assert [line[:9] for line in sorted(joined.stdout.splitlines())] == ["[2] False", "[3] False"]

    samples = max(int(x.stem.partition("-")[2]) for x in saved.parent.glob("*.safetensors"))
    epochs = samples // 2400 + 1
    weights = json.loads(processes.check(1, main, epochs).stdout.partition("True")[2])
    for ours, theirs in zip(weights, plain_loop(2400, 12, epochs, 0).values(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-12)


def test_a_rank_of_open_run_is_drained_between_two_iterations(processes, operator):
    def main():
        import torch

        from nexus_elastic.pytorch import open_run

        model = torch.nn.Linear(1, 1, bias=False).double()
        torch.nn.init.zeros_(model.weight)
        optimizer = torch.optim.SGD(model.parameters(), 1)
        loader = torch.utils.data.DataLoader(torch.ones(600, 1).double())
        with open_run(save_path="saved") as run:
            loader = run.prepare(model, optimizer, loader)[2]
            for _ in run.epochs():
                for x in loader:
                    model(x).mean().backward()
                    time.sleep(0.01)
                    optimizer.step()
        print(run.steps, model.weight.item())

    job = processes.start_job(3, main, options=["--no-prefix"])
    operator.status_when(trains_on(3))
    for _ in range(2):
        operator.say("drain", "0")
    assert "Add one first" in operator.refusal("drain", "0")
    operator.say("stop")
    steps, weight = (ended := finish(job)).stdout.split()
    assert ended.returncode == 0
    check_says_only_drained(ended.stderr)
    torch.testing.assert_close(float(weight), -float(steps))


async def count():
    from nexus_elastic import open_elastic_world

    async with open_elastic_world(min_size=2) as world:
        while not await world.step(all_reduce, os.path.exists("end"), "or"):
            await trio.sleep(0.01)
    print("left" if world.left else "done")


def has_size(size):
    return lambda x: len(x["ranks"]) == size and all(each["last_calls"] for each in x["ranks"])


@pytest.mark.parametrize("has_launcher", [False, True])
def test_workers_join_from_another_host_and_are_replaced_and_drained(
    processes, hosts, operator, has_launcher
):
    home, away = hosts.add(2)
    address, script = f"{home.address}:{PORT}", processes.script(count)
    settings = {"key": operator.key, "job": "ours", "topology": "hypercube"}
    if has_launcher:
        run = ["-m", "nexus_trio", "run", "-n2", "--rendezvous", address, script]
        founders = [home.python(*run, **settings)]
    else:
        founders = hosts.start_world([home, home], count, **settings)
    operator.status_when(has_size(2), on=home)
    assert "the job needs 2" in operator.refusal("drain", "1", on=home)
    guest = operator.start("run", "--join", address, "-n2", "--respawn", script, on=away)
    victim = pids(operator.status_when(has_size(4), address, on=away))[3]
    os.kill(victim, signal.SIGKILL)
    operator.status_when(lambda x: has_size(4)(x) and victim not in pids(x), on=away)
    assert "has left, and 3 go on" in operator.say("drain", "2", address, on=away)
    assert "only training" in operator.refusal("stop", on=home)
    (processes.folder / "end").touch()
    ended = [finish(each) for each in [*founders, guest]]
    assert [each.returncode for each in ended] == [0] * len(ended)
    assert sorted(ended[-1].stdout.split()[1::2]) == ["done", "left"]
    assert not any("refused" in each.stderr for each in ended)


def test_what_a_job_cannot_do_is_refused(processes, operator, free_address):
    script = processes.script(hang)
    assert "refused" in operator.refusal("run", "--join", free_address, "-n1", script)
    job = processes.start_job(4, hang, options=["--rendezvous", free_address])
    operator.status_when(verdict_is("waiting", 2))
    assert "not elastic" in operator.refusal("run", "--join", free_address, "-n1", script)
    assert "needs all its ranks" in operator.refusal("drain", "0")
    job.terminate()
    job.wait()
    processes.start_job(1, train_on, {})
    operator.status_when(trains_on(1))
    assert "has a save_path" in operator.refusal("save")


def test_a_save_that_fails_says_so(processes, operator):
    processes.start_job(2, train_on, {"save_path": "saved", "save_every": 10**9})
    operator.status_when(trains_on(2))
    (folder := processes.folder / "saved").rename(processes.folder / "moved")
    folder.touch()
    assert "cannot be written" in operator.refusal("save")
    assert "cannot be written" in operator.status_when(verdict_is("unsaved"))["verdict"]["text"]
    assert "So the run goes on" in operator.refusal("stop")
    folder.unlink()
    (processes.folder / "moved").rename(folder)
    assert "The run has stopped. Saved " in operator.say("stop")


def test_a_joiner_with_other_arguments_is_cautioned_and_not_left_unable_to_save(
    processes, operator
):
    job = processes.start_job(1, train_on, {"save_path": "saved", "max_size": 2})
    address = operator.status_when(trains_on(1))["address"]
    script = processes.script(train_on, {"max_size": 2})
    guest = operator.start("run", "--join", address, "-n2", script, "--lr", "a b")
    assert "arguments are [], and those of these ranks [--lr 'a b']" in guest.stderr.readline()
    assert "takes 2, so some here wait" in guest.stderr.readline()
    operator.status_when(trains_on(2))
    assert "no other rank has a save_path" in operator.refusal("drain", "0")
    job.terminate()


@pytest.mark.parametrize("command", ["save", "stop", "drain 0"])
def test_a_request_fails_if_the_ranks_die_before_they_heed_it(processes, operator, command):
    processes.start_job(2, train_on, {"save_path": "saved"}, options=["--min=1"])
    ranks = pids(operator.status_when(trains_on(2)))
    (processes.folder / "hold").touch()
    operator.status_when(lambda x: any(each["state"] == "blocked" for each in x["ranks"]))
    request = operator.start(*command.split())
    assert "waits for the next step" in request.stderr.readline()
    if command == "drain 0":
        assert "others are leaving" in operator.refusal("drain", "1")
    for pid in ranks:
        os.kill(pid, signal.SIGKILL)
    assert (ended := finish(request)).returncode == 1 and "its ranks have died" in ended.stderr


def test_a_rank_that_does_not_answer_is_not_counted_on_to_stay(processes, operator):
    processes.start_job(2, train_on, {})
    os.kill(victim := pids(operator.status_when(trains_on(2)))[1], signal.SIGSTOP)
    assert "do not answer" in operator.refusal("drain", "0")
    os.kill(victim, signal.SIGCONT)
    assert "has left, and 1 go on" in operator.say("drain", "1")


def test_a_job_moves_to_workers_that_have_joined_and_is_watched_into_its_next_run(
    processes, operator, free_address
):
    async def main():
        from nexus_elastic import open_elastic_world

        for name in ("first", "second"):
            while not os.path.exists(f"begin {name}"):
                await trio.sleep(0.01)
            async with open_elastic_world() as world:
                while not await world.step(all_reduce, os.path.exists(f"end {name}"), "or"):
                    await trio.sleep(0.01)
            if world.left:
                return
        print(world.comm.size)

    (processes.folder / "begin first").touch()
    job = processes.start_job(2, main, options=["--rendezvous", free_address])
    operator.status_when(has_size(2))
    guest = operator.start("run", "--join", free_address, "-n2", processes.script(main))
    first = operator.status_when(has_size(4))["id"]
    watch = operator.start("status", "--watch", "--json")
    assert json.loads(watch.stdout.readline())["id"] == first
    for _ in range(2):
        operator.say("drain", "0")
    assert "stays as their rendezvous" in job.stderr.readline()
    (processes.folder / "end first").touch()
    assert "processes go on" in watch.stderr.readline()
    (processes.folder / "begin second").touch()
    while (status := json.loads(watch.stdout.readline()))["id"] == first or not has_size(2)(status):
        pass
    (processes.folder / "end second").touch()
    assert sorted(finish(guest).stdout.splitlines()) == ["[2] 2", "[3] 2"]
    assert [finish(each).returncode for each in (job, guest, watch)] == [0, 0, 0]


def test_a_worker_that_comes_after_the_end_is_told_so(processes, operator, free_address):
    def late():
        from nexus_elastic import open_blocking_elastic_world

        print("started", flush=True)
        while not os.path.exists("go"):
            time.sleep(0.01)
        with open_blocking_elastic_world():
            pass

    job = processes.start_job(2, count, options=["--rendezvous", free_address])
    operator.status_when(has_size(2))
    guest = operator.start("run", "--join", free_address, "-n1", processes.script(late))
    assert "started" in guest.stdout.readline()
    (processes.folder / "end").touch()
    assert "stays as their rendezvous" in job.stderr.readline()
    (processes.folder / "go").touch()
    assert "has ended" in finish(guest).stderr and finish(job).returncode == 0
