"""Pools of real processes, with real signals and threads."""

# ruff: noqa: F821 (The scripts see the prelude of processes.py.)

import json
import os
import signal

from support.docs_code import write_files
from support.hosts import PORT, succeed


async def serving():
    """`hold` prints its pid, and waits for a file of the name that it is given."""
    from nexus_elastic import open_pool

    def hold(name):
        print(os.getpid(), flush=True)
        while not os.path.exists(name):
            trio.from_thread.check_cancelled()
            time.sleep(0.01)
        return os.getpid()

    async with open_pool({"square": lambda x: x * x, "hold": hold}) as pool:
        await pool.wait_closed()


async def holding(address, names, patience=60):
    from nexus_elastic import open_pool_client

    async with open_pool_client(address, Config(unreachable_timeout=patience)) as pool:
        print(await pool.map("hold", names))


def test_the_programs_in_the_docs_work(processes, operator, free_address):
    write_files("pool.md", processes.folder)
    write_files("guide.md", processes.folder)
    assert operator.say("run", "-n3", "squares.py") == "[0] 49 71820100\n"
    job = processes.start_job(2, serving, options=["--rendezvous", free_address])
    operator.status_when(lambda status: status["ranks"][0]["load"])
    clients = [processes.start(script, free_address) for script in ("ask.py", "from_asyncio.py")]
    assert succeed(clients) == ["[1, 4, 9]", "[4, 9]"]
    job.send_signal(signal.SIGTERM)
    assert "Traceback" not in job.communicate()[1]


def test_sigterm_lets_the_running_task_finish_and_status_shows_the_wait(
    processes, operator, free_address
):
    job = processes.start_job(2, serving, options=["--rendezvous", free_address, "--no-prefix"])
    client = processes.start(processes.script(holding, free_address, ["go"] * 3))
    leaver, stayer = (int(job.stdout.readline()) for _ in range(2))
    os.kill(leaver, signal.SIGTERM)

    def is_draining(status):
        loads = {each["pid"]: each["load"] for each in status["ranks"]}
        return loads[leaver]["is_draining"] and loads[stayer]["clients_waiting"] == 1

    operator.status_when(is_draining)
    assert "1 client(s) with more, 2 of 2 slots busy" in operator.say("status")
    (processes.folder / "go").touch()
    assert sorted(json.loads(succeed([client])[0])) == sorted([leaver, stayer, stayer])
    operator.status_when(lambda status: len(status["ranks"]) == 1)
    operator.say("stop")
    assert succeed([job]) == [str(stayer)]


def test_a_poisonous_task_kills_three_workers_which_are_replaced(processes):
    async def main():
        from nexus_elastic import open_pool

        handlers = {"kill": lambda: os.kill(os.getpid(), signal.SIGKILL), "abs": abs}
        is_front_end = Config().rank == 0
        config = Config(unreachable_timeout=100)
        async with open_pool(handlers, max_concurrent=int(not is_front_end), config=config) as pool:
            if is_front_end:
                try:
                    await pool.submit("kill")
                except PeerFailed as error:
                    print(error)
                print(sum(await pool.map("abs", range(-1000, 0))))
                await until(lambda: len(pool.members) == 3)
                pool.shutdown()
            await pool.wait_closed()

    result = processes.check(3, main, options=["--min=1", "--respawn"])
    assert "has lost 3 worker(s)" in result.stdout and "500500" in result.stdout


def test_a_task_outlives_its_workers_host(hosts, processes):
    places = hosts.add(4)
    members = hosts.start_world(places[:3], serving, unreachable_timeout=3)
    client = places[3].start(holding, f"{places[0].address}:{PORT}", ["go"] * 3, 5)
    pids = [int(each.stdout.readline()) for each in members]
    hosts.cut(places[2])
    assert members[2].wait() == 1 and "QuorumLost" in members[2].stderr.read()
    (processes.folder / "go").touch()
    assert set(json.loads(succeed([client])[0])) == set(pids[:2])
    for each in members[:2]:
        each.terminate()
    succeed(members[:2])


def test_a_handlers_forked_child_can_be_terminated(processes):
    async def main():
        import multiprocessing

        from nexus_elastic import open_pool

        def fork():
            child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[20])
            child.start()
            child.terminate()
            child.join()
            return child.exitcode

        async with open_pool({"fork": fork}) as pool:
            print(await pool.submit("fork"))

    assert str(-signal.SIGTERM) in processes.check(1, main).stdout
