"""A run that is cut short by a signal is saved, and does not exit as if it were done."""

import json
import os
import signal

import numpy as np
import pytest
import safetensors.numpy
import trio

from nexus_elastic.training._checkpoints import file_format
from support import wait_until
from support.models import saved_samples
from support.processes import finish


async def endless_job(policy="Sync", min_size=1):
    import json

    from nexus_elastic import training
    from support.models import fit_points

    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # The tests may run under nohup.
    try:
        await fit_points(
            size=6000,
            batch_size=2,
            epochs=10**6,
            policy=getattr(training, policy)(),
            min_size=min_size,
            save_path="saved",
            save_every=10**9,
            pause=lambda _: 0.001,
            after=lambda worker, step: step.averaged and print("step", os.getpid(), flush=True),
        )
    except training.Preempted as end:
        weight = end.state.params["weight"].tolist()
        print("end", json.dumps([end.state.complete, end.state.samples, weight]))
        raise


def pids_at_work(job, count):
    pids = set()
    while len(pids) < count:
        line = job.stdout.readline()
        assert "step" in line, job.stderr.read()
        pids.add(int(line.split()[-1]))
    return sorted(pids)


@pytest.mark.parametrize(("policy", "number"), [("Sync", signal.SIGTERM), ("Async", signal.SIGHUP)])
def test_it_ends_one_rank_and_then_one_that_waits_for_joiners(
    processes, free_address, policy, number
):
    script = processes.script(endless_job, policy, 2)
    settings = {"NEXUS_TRIO_RENDEZVOUS": free_address, "NEXUS_TRIO_SIZE": "3"}
    ranks = [processes.start(script, env=settings | {"NEXUS_TRIO_RANK": str(n)}) for n in range(3)]
    for process in ranks:
        pids_at_work(process, 1)
    for process in reversed(ranks):
        process.send_signal(number)
        output, errors = process.stdout.read(), process.stderr.read()
        assert process.wait() == 128 + number and "Traceback" not in errors, errors
        complete, samples, weight = json.loads(output.partition("end ")[2])
        path = processes.folder / "saved" / f"checkpoint-{samples:012}.safetensors"
        assert not complete and safetensors.numpy.load_file(path)["model/weight"].tolist() == weight


def test_under_the_launcher_the_others_go_on_and_the_last_fails_the_job(processes):
    job = processes.start_job(2, endless_job)
    first, second = pids_at_work(job, 2)
    os.kill(first, signal.SIGTERM)
    while "told to end, and has saved its work" not in (line := job.stderr.readline()):
        assert line
    os.kill(second, signal.SIGTERM)
    assert finish(job).returncode == 143
    assert saved_samples(processes.folder / "saved")


def test_sigusr1_saves_and_the_run_goes_on(processes):
    job = processes.start_job(2, endless_job)
    pids_at_work(job, 2)
    for count in (1, 2):
        job.send_signal(signal.SIGUSR1)
        while len(saved_samples(processes.folder / "saved")) < count:
            pids_at_work(job, 2)


async def stuck_in_a_batch(size):
    """The third batch goes on until there is a file named ``go``."""
    import itertools
    from pathlib import Path

    import torch

    from nexus_elastic.training import train
    from support import wait_until

    def loss_fn(model, data):
        if next(batches) == 3:
            print("step", os.getpid(), flush=True)
            wait_until(Path("go").exists, 200)
        return model.weight[0].sum()

    model, batches = torch.nn.Embedding(size // 10, 10), itertools.count(1)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    await train(model, optimizer, range(10**6), loss_fn, batch_size=1, save_path="saved")


@pytest.mark.parametrize("size", [10, pytest.param(10**8, marks=pytest.mark.gigabytes)])
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT], ids=["SIGTERM", "Ctrl-C"])
def test_the_launcher_waits_for_a_batch_that_outlasts_its_grace(processes, size, number):
    job = processes.start_job(2, stuck_in_a_batch, size)
    pids_at_work(job, 2)
    job.send_signal(number)
    if number == signal.SIGTERM:
        assert "for the ranks to save or finish their work" in job.stderr.readline()
        (processes.folder / "go").touch()
    assert finish(job).returncode == 128 + number
    (path,) = (processes.folder / "saved").glob("checkpoint-*")
    state = file_format.read(path).state
    assert state["samples"] == 4 and state["optimizer"]["state"][0]["exp_avg"].numel() == size


@pytest.mark.parametrize("size", [10, pytest.param(10**8, marks=pytest.mark.gigabytes)])
def test_sigusr1_in_a_long_batch_saves_after_it(processes, size):
    job = processes.start_job(2, stuck_in_a_batch, size)
    for pid in pids_at_work(job, 2):
        os.kill(pid, signal.SIGUSR1)
    (processes.folder / "go").touch()
    wait_until(lambda: saved_samples(processes.folder / "saved") == [6], 200)
    assert job.poll() is None


@pytest.mark.parametrize("how", ["--grace", "Ctrl-C"])
def test_it_says_when_it_has_had_to_kill(processes, how):
    job = processes.start_job(1, stuck_in_a_batch, 10, options=["--grace=0.1"] * (how == "--grace"))
    pids_at_work(job, 1)
    job.terminate()
    if how == "Ctrl-C":
        assert "Ctrl-C ends them now" in job.stderr.readline()
        job.send_signal(signal.SIGINT)
    assert "and has been killed. What it had not saved is lost" in job.stderr.read()
    assert job.wait() == 143


def test_finish_returns_within_the_block_and_a_forward_pass_does_not_tear_the_save(processes):
    async def main():
        import threading

        import safetensors.numpy

        from nexus_elastic.training import open_worker
        from support.models import SGD, Model

        hashed, counted, save = threading.Event(), threading.Event(), safetensors.numpy.save_file

        def save_late(*args):
            hashed.set()
            counted.wait()
            save(*args)

        safetensors.numpy.save_file = save_late
        model = Model({"batches": np.zeros(1, int)}, w=0.0)
        async with open_worker(model, SGD(model), range(99), save_path="saved") as worker:
            await worker.next_plan()
            await worker.next_batch()
            signal.raise_signal(signal.SIGTERM)
            await trio.to_thread.run_sync(hashed.wait)
            model.buffers["batches"] += 1
            counted.set()
            print((await worker.step(0)).shutdown, (await worker.finish()).complete)
        print("It has gone on.")

    job = finish(processes.start(processes.script(main)))
    assert (job.returncode, job.stdout) == (143, "True False\n")
    assert (
        job.stderr == f"this rank ends early. Its 0 samples are saved in {processes.folder}/saved\n"
    )
    (path,) = (processes.folder / "saved").glob("checkpoint-*")
    assert file_format.read(path).state["model"]["batches"] == 0


def test_a_programs_own_handlers_are_kept(processes):
    async def main():
        from support.models import fit_points

        def handler(*_):
            print("mine")

        signal.signal(signal.SIGUSR1, handler)
        signal.signal(signal.SIGHUP, signal.SIG_IGN)

        def after(worker, _):
            signal.raise_signal(signal.SIGUSR1)
            signal.raise_signal(signal.SIGHUP)

        assert (await fit_points(save_path="saved", after=after)).complete
        assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
        assert signal.getsignal(signal.SIGUSR1) is handler

    assert "mine" in processes.check(1, main).stdout


def test_a_run_is_not_complete_until_its_last_validation(processes):
    async def main():
        from nexus_elastic.training import Preempted, Validation
        from support.models import fit_points

        options = {"save_path": "saved", "validation": Validation([0], lambda *_: 0)}
        try:
            await fit_points(after=lambda *_: signal.raise_signal(signal.SIGTERM), **options)
        except Preempted as end:
            print(end.state.samples, end.state.complete)
        print((await fit_points(**options)).complete)

    assert finish(processes.start(processes.script(main))).stdout == "24 False\nTrue\n"


@pytest.mark.parametrize("place", ["evaluate", "the loop"])
def test_a_signal_in_the_middle_of_the_programs_own_work_saves_a_whole_state(processes, place):
    async def main(place):
        from pathlib import Path

        from nexus_elastic.training import open_worker
        from support import wait_until
        from support.models import SGD, Model

        def signal_and_wait_for_the_save():
            os.kill(os.getpid(), signal.SIGTERM)
            wait_until(lambda: any(Path("saved").glob("checkpoint-*")), 100)

        def evaluate_other_weights(model):
            model.params["w"] += 99
            signal_and_wait_for_the_save()
            model.params["w"] -= 99

        model, state = Model(w=1.0), {"steps": 0}
        options = {"save_path": "saved", "state": state, "evaluate": evaluate_other_weights}
        async with open_worker(model, SGD(model), [0], **options) as worker:
            await worker.next_plan()
            while await worker.next_batch():
                await worker.step(0)
                if place == "the loop":
                    await trio.to_thread.run_sync(signal_and_wait_for_the_save)
                state["steps"] += 1

    job = finish(processes.start(processes.script(main, place)))
    assert job.returncode == 143, job.stderr
    saved = file_format.read(*(processes.folder / "saved").glob("checkpoint-*")).state
    assert (saved["model"], saved["state"]) == ({"w": 1}, {"steps": 1})


def test_a_rank_that_is_told_to_end_uses_up_no_restart(processes):
    job = processes.start_job(3, endless_job, options=["--min=1", "--respawn", "--max-restarts=1"])
    pids = pids_at_work(job, 3)
    for pid, number, sequel in zip(
        pids, (15, 9), ("saved its work", "a replacement"), strict=False
    ):
        os.kill(pid, number)
        while not (line := job.stderr.readline()).startswith("nexus-trio:"):
            assert line
        assert sequel in line
