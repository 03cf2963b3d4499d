"""An elastic world in a program without an event loop."""

# ruff: noqa: F821 (The ranks' functions see the prelude of processes.py.)

import signal
import threading

import numpy as np
import pytest
import trio
import trio.testing

from nexus_collectives import all_reduce
from nexus_elastic import open_blocking_elastic_world
from support.docs_code import write_files
from support.processes import finish


def counting(kind):
    """Each step adds 1, whoever takes part. Rank 2 dies in its fourth, and rank 1 leaves."""
    from nexus_elastic import open_blocking_elastic_world

    founder, state, attempts = os.environ.get("NEXUS_TRIO_RANK"), {"step": 0}, []
    state["total"] = total = np.zeros(3)

    def prepare(comm):
        total[:] += 1  # Before the collective, so that only the rollback can take it back.
        attempts.append(state["step"])
        if founder == "2" and state["step"] == 3:
            os.kill(os.getpid(), signal.SIGKILL)

    def plain(comm):
        prepare(comm)
        world.run(all_reduce, total, "max")

    async def asynchronous(comm):
        prepare(comm)
        await all_reduce(comm, total, "max")

    with open_blocking_elastic_world(state, min_size=2) as world:
        while state["step"] < 10:
            world.step(locals()[kind])
            state["step"] += 1
            if founder == "1" and state["step"] == 5:
                world.request_leave()
    print(total.tolist(), world.left, attempts.count(3))


@pytest.mark.parametrize("kind", ["plain", "asynchronous"])
def test_it_goes_on_through_a_death_a_leave_and_a_join(processes, free_address, kind):
    script = processes.script(counting, kind)
    env = {"NEXUS_TRIO_RENDEZVOUS": free_address, "NEXUS_TRIO_SIZE": "3"}
    first, leaver, victim = (
        processes.start(script, env=env | {"NEXUS_TRIO_RANK": str(n)}) for n in range(3)
    )
    assert victim.wait() == -signal.SIGKILL
    assert (left := finish(leaver)).stdout.endswith("] True 2\n"), left.stderr
    joiner = processes.start(script, env=env)
    assert finish(first).stdout == "[10.0, 10.0, 10.0] False 2\n"
    assert finish(joiner).stdout == "[10.0, 10.0, 10.0] False 0\n"


def test_a_step_that_raises_is_taken_back_and_the_world_goes_on():
    def fail(comm, x):
        x += 1
        world.step(all_reduce, x)

    with open_blocking_elastic_world() as world:
        with pytest.raises(trio.BusyResourceError, match="only `run`"):
            world.step(fail, x := np.zeros(2))
        assert world.step(lambda comm: all_reduce(comm, x)) is x and not x.any()
        assert world.boundary() is None and world.recover() is None
        with pytest.raises(ValueError, match="a rank must be"):
            world.request_leave(5)
    with pytest.raises(trio.ClosedResourceError, match="open_blocking_elastic_world"):
        world.boundary()


def test_the_program_in_the_docs_converges(processes):
    (script,) = write_files("elastic.md", processes.folder)
    job = processes.command("run", "-n2", "--no-prefix", script)
    assert (job.returncode, job.stdout.split()) == (0, ["1.0000"] * 2)


def test_a_signals_handler_may_make_a_call_during_another():
    over = trio.Event()

    async def interrupt_and_wait(comm):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
        await over.wait()

    async def end_the_other(comm):
        over.set()
        await trio.testing.wait_all_tasks_blocked()

    with open_blocking_elastic_world() as world:
        former = signal.signal(signal.SIGUSR1, lambda *_: world.run(end_the_other))
        try:
            world.run(interrupt_and_wait)
        finally:
            signal.signal(signal.SIGUSR1, former)
    assert over.is_set()
