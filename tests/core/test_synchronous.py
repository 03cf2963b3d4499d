"""`launch` and `open_blocking_world`."""

import asyncio
import os
import signal
import sys
import time

import numpy as np
import psutil
import pytest

from nexus_collectives import all_reduce, barrier
from nexus_trio import Config, ConfigError, PeerFailed, RemoteError, launch, open_blocking_world
from support import forking, wait_until
from support.processes import children, finish, is_running

WORK = """
import os, trio
from nexus_collectives import all_reduce

async def total(comm, x):
    return {"sum": await all_reduce(comm, x), "via": comm.stats()[1 - comm.rank].transport}

async def fail(comm, how):
    if comm.rank == 1:
        os.kill(os.getpid(), 9) if how == "killed" else {}["the cause"]
    await trio.sleep_forever()

async def idle(comm):
    print("ready")
    await trio.sleep_forever()
"""


@pytest.fixture
def work(processes, monkeypatch):
    (processes.folder / "work.py").write_text(WORK)
    monkeypatch.syspath_prepend(processes.folder)
    yield
    assert not any(is_running(each.pid) for each in children())


def test_launch_returns_results_by_rank_from_inside_a_running_loop(work):
    async def notebook_cell():
        return launch(2, "work:total", np.arange(3), config=Config(transports="tcp"))

    for result in asyncio.run(notebook_cell()):
        assert (result["sum"].tolist(), result["via"]) == ([0, 2, 4], "tcp")


def test_launch_takes_a_function_from_a_cell_with_its_globals_and_its_types(processes):
    cell = """if True:
        import dataclasses, threading
        import numpy as np
        from nexus_collectives import all_reduce
        from nexus_trio import launch, register_type

        @register_type
        @dataclasses.dataclass
        class Total:
            value: object

        OFFSET, LOCK = 10, threading.Lock()
        register_type(type("Unrelated", (), {}), lambda _: LOCK.locked(), bool)

        def shift(x):
            return x + OFFSET

        async def work(comm, start):
            assert type(start) is Total
            return Total(await all_reduce(comm, shift(start.value)))

        async def locks(comm):
            return LOCK.locked()

        assert launch(2, work, Total(1)) == [Total(22)] * 2
        launch(2, locks)
    """
    result = finish(processes.start("-c", cell, fresh=True))
    assert "TypeError: <function locks" in result.stderr and "inside the function" in result.stderr


def test_launch_raises_the_first_cause(work, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", forking.PYTHONPATH)  # The test above has new interpreters.
    monkeypatch.setattr("subprocess.Popen", forking.Popen)
    with pytest.raises(RemoteError, match="KeyError: 'the cause'") as caught:
        launch(3, "work:fail", "raises")
    assert caught.value.rank == 1
    with pytest.raises(PeerFailed, match="SIGKILL") as caught:
        launch(3, "work:fail", "killed")
    assert caught.value.ranks == (1,)


@pytest.mark.parametrize(
    ("error", "arguments"),
    [
        (ValueError, (0, "work:idle")),
        (TypeError, (2, lambda comm: None)),
        (TypeError, (2, None)),
        (ValueError, (2, "work.idle")),
        (ValueError, (2, "no_such_module:idle")),
        (ValueError, (2, "__main__:idle")),
        (TypeError, (2, "work:idle", object())),
    ],
)
def test_launch_refuses(work, error, arguments):
    with pytest.raises(error):
        launch(*arguments)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_no_rank_outlives_an_interrupted_launch(work, processes, number):
    def main():
        try:
            launch(2, "work:idle")
        except KeyboardInterrupt:
            sys.exit(42)

    caller = processes.start(processes.script(main))
    assert "ready" in caller.stdout.readline()
    assert "ready" in caller.stdout.readline()
    family = [each.pid for each in psutil.Process(caller.pid).children(recursive=True)]
    caller.send_signal(number)
    assert finish(caller).returncode == (42 if number == signal.SIGINT else -number)
    wait_until(lambda: not any(map(is_running, family)), 5)


def test_a_blocking_world_of_one():
    with pytest.raises(KeyError), open_blocking_world() as world:
        assert world.run(all_reduce, 2.0, op="max") == 2
        with pytest.raises(TypeError):
            world.run(all_reduce, "text")
        raise KeyError
    with pytest.raises(Exception, match="has ended"):
        world.run(barrier)
    with pytest.raises(ConfigError), open_blocking_world(Config(size=2)):
        pass


def test_a_blocking_world_answers_its_peers_while_the_program_works(processes):
    def main():
        with open_blocking_world(Config(stall_timeout=1.5)) as world:
            time.sleep(3 * world.comm.rank)
            assert world.run(all_reduce, np.ones(2)).tolist() == [2, 2]

    processes.check(2, main)


def test_an_exception_in_a_blocking_world_reaches_the_others(processes):
    def main():
        with open_blocking_world() as world:
            if world.comm.rank == 0:
                raise KeyError("the cause")
            if world.comm.rank == 1:
                world.run(lambda comm: comm.recv(0))

    errors = processes.job(3, main, options=["--grace", "60"]).stderr
    assert errors.count("nexus_trio.RemoteError: ") == 2
    assert errors.endswith("[0] KeyError: 'the cause'\n")


def test_ctrl_c_cancels_a_blocking_call_and_the_world_goes_on(processes):
    def main():
        import pytest

        async def interrupted(comm):
            os.kill(os.getpid(), signal.SIGINT)
            await comm.recv(1 - comm.rank)

        with open_blocking_world() as world:
            with pytest.raises(KeyboardInterrupt):
                world.run(interrupted)
            world.run(barrier)
            assert world.run(lambda comm: comm.sendrecv(7, 1 - comm.rank, 1 - comm.rank)) == 7

    processes.check(2, main)


def test_a_blocking_world_refuses_its_own_thread_and_forks(processes):
    def main():
        import pytest

        async def nested(comm):
            world.run(barrier)

        with open_blocking_world() as world:
            with pytest.raises(RuntimeError, match="own thread"):
                world.run(nested)
            if not (child := os.fork()):
                with pytest.raises(Exception, match="forked child"):
                    world.run(barrier)
                sys.exit(0)
            assert os.waitpid(child, 0)[1] == 0
            world.run(barrier)

    processes.check(2, main)


def test_what_is_not_an_exception_leaves_a_blocking_call_as_itself_too():
    async def give_up(comm):
        sys.exit(2)

    with open_blocking_world() as world:
        with pytest.raises(SystemExit, match="2"):
            world.run(give_up)
        assert world.run(all_reduce, 5) == 5
