"""A restarted process never founds a second world beside the first.

`Crew.finish` checks that all processes have committed one history, with the state carried along.
"""

import os
import signal
import socket
import subprocess
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from nexus_elastic import open_elastic_world
from nexus_trio import Config, Evicted
from nexus_trio._startup.directory import BEACON_WAIT
from nexus_trio._startup.endpoints import listen_at
from nexus_trio._startup.rendezvous import open_rendezvous
from nexus_trio.lowlevel import split_address
from support import KEY, proxy, until, wait_until
from support.crew import Crew, Hand
from support.hosts import PORT
from support.processes import finish


@pytest.fixture
def crew(processes, free_address):
    return Crew(processes, free_address)


def restart(crew, hand, *program, **settings):
    """As a supervisor does: at once, and with the same settings."""
    hand.process.kill()
    hand.wait()
    survivors = [each for each in crew.members if each is not hand]
    return crew.expect([*survivors, crew.start(*program, **settings)])[-1]


@pytest.mark.parametrize("scheme", ["", "quic://"])
def test_a_restarted_founder_joins_the_world_that_grew_from_it(processes, free_address, scheme):
    crew = Crew(processes, scheme + free_address)
    (founder,) = crew.found(1)
    crew.join()
    again = restart(crew, founder, rank=0, size=1)
    crew.join()  # By the rendezvous, which the new rank 0 keeps open.
    crew.finish()
    assert again.stderr == ""


def test_a_rolling_restart_of_every_rank_keeps_the_state(crew):
    hands = list(crew.found(3))
    for rank in (0, 1, 2, 0):
        hands[rank] = restart(crew, hands[rank], rank=rank, size=3)
    crew.finish()


def test_a_rolling_restart_keeps_the_state_between_hosts(hosts, processes):
    places = hosts.add(3)
    crew = Crew(processes, f"{places[0].address}:{PORT}", size=3)
    hands = [crew.start(under=at.under, rank=rank) for rank, at in enumerate(places)]
    crew.expect(hands)
    for rank in (1, 0, 2, 0):
        hands[rank] = restart(crew, hands[rank], under=places[rank].under, rank=rank)
    crew.finish()


def test_all_founders_restart_at_once_and_join_the_one_joiner(crew):
    founders = crew.found(2)
    joiner = crew.join()
    for each in founders:
        crew.remove(each)
    again = [crew.start(rank=rank, size=2) for rank in range(2)]
    joiner.wait_for("step", lambda step: {each.pid for each in again} < set(step["pids"]))
    crew.members += again
    crew.finish()


def test_a_member_that_never_called_the_rendezvous_leads_a_restarted_founder_back(crew):
    (founder,) = crew.found(1)
    crew.join(rendezvous=founder.address)
    restart(crew, founder, rank=0, size=1)
    crew.finish()


def test_a_founder_that_listened_everywhere_is_led_back_from_another_host(hosts, processes):
    a, b, c = hosts.add(3)
    crew = Crew(processes, f"0.0.0.0:{PORT}")
    (founder,) = crew.expect([crew.start(under=a.under, rank=0, size=1)])
    port = split_address(founder.address)[1]
    first = crew.join(under=b.under, rendezvous=f"{a.address}:{port}")
    crew.join(under=c.under, rendezvous=first.address)
    restart(crew, founder, under=a.under, rank=0, size=1)
    crew.finish()


def test_a_founder_without_a_rendezvous_is_led_back_at_its_fixed_port(processes, free_address):
    crew = Crew(processes, "")
    (founder,) = crew.expect([crew.start(listen=free_address)])
    crew.join(rendezvous=free_address)
    restart(crew, founder, listen=free_address)
    crew.join(rendezvous=free_address)
    crew.finish()


def test_a_restarted_founder_asks_the_members_in_its_list(crew):
    (founder,) = crew.found(1)
    survivor = crew.join()
    with socket.create_server(("127.0.0.1", 0)) as holder:
        unknown = f"127.0.0.1:{holder.getsockname()[1]}"  # No beacon calls there.
    restart(crew, founder, rank=0, size=1, rendezvous=f"{unknown},{survivor.address}")
    crew.finish()


async def work_and_compute(how):
    """On SIGUSR2 it blocks its loop, until the file `go on` is there."""
    from support import crew

    def compute(*_):
        crew.say(computing=True)
        while not os.path.exists("go on"):
            time.sleep(0.01) if how == "outside Python" else sum(range(10_000))

    signal.signal(signal.SIGUSR2, compute)
    await crew.work()


@pytest.mark.parametrize("how", ["outside Python", "in Python"])
def test_a_restarted_founder_finds_survivors_whose_loops_are_blocked(processes, free_address, how):
    crew = Crew(processes, free_address, transports="tcp", encrypt=1)
    (founder,) = crew.found(1)
    survivor = crew.join([work_and_compute, how])
    survivor.signal(signal.SIGUSR2)
    survivor.wait_for("computing")
    founder.process.kill()
    founder.wait()
    listeners = {each.laddr for each in psutil.Process(survivor.pid).net_connections("unix")}

    def count_sockets():
        """A call that waits to be accepted is listed under its listener's name."""
        lines = Path("/proc/net/unix").read_text().splitlines()
        return sum(line.split()[-1] in listeners for line in lines)

    before, again = count_sockets(), crew.start(rank=0, size=1)

    def calls_the_survivor():
        assert not again.said("address"), "it has founded a world"
        return count_sockets() > before

    wait_until(calls_the_survivor, 60)
    (processes.folder / "go on").touch()
    crew.expect([survivor, again])
    crew.finish()


@pytest.fixture
def trails(tmp_path):
    """The variables that give a test a folder of its own for them, and a way to list them."""
    return {"XDG_RUNTIME_DIR": str(tmp_path)}, lambda: list(tmp_path.glob("nexus-trio-*/*"))


def is_listening(pid):
    """Whether it has a TCP socket. psutil sees none in another network namespace."""
    inodes = {line.split()[9] for line in Path(f"/proc/{pid}/net/tcp").read_text().splitlines()}
    with suppress(FileNotFoundError):
        return any(os.readlink(each)[8:-1] in inodes for each in Path(f"/proc/{pid}/fd").iterdir())
    return False


def restart_while_stopped(crew, founder, survivors, list_trails, **settings):
    wait_until(list_trails, 60)
    for each in survivors:
        each.signal(signal.SIGSTOP)
    founder.process.kill()
    founder.wait()
    again = crew.start(**settings)
    wait_until(lambda: is_listening(again.pid), 60)
    with pytest.raises(subprocess.TimeoutExpired):
        again.process.wait(3 * BEACON_WAIT)
    assert not again.said("address"), "it has founded a world"
    for each in survivors:
        each.signal(signal.SIGCONT)
    crew.expect([*survivors, again])
    crew.finish()
    assert list_trails() == []


@pytest.mark.parametrize("home", ["rendezvous", "listen"])
def test_a_restarted_founder_waits_for_a_survivor_that_is_stopped(
    processes, free_address, home, trails
):
    crew = Crew(processes, "", env=trails[0])
    settings = {home: free_address, "rank": 0, "size": 1}
    (founder,) = crew.expect([crew.start(**settings)])
    survivor = crew.join(rendezvous=free_address)
    restart_while_stopped(crew, founder, [survivor], trails[1], **settings)


def test_a_restarted_founder_waits_for_stopped_survivors_on_another_host(hosts, processes, trails):
    a, b = hosts.add(2)
    crew = Crew(processes, f"{a.address}:{PORT}", env=trails[0])
    settings = {"under": a.under, "rank": 0, "size": 1}
    (founder,) = crew.expect([crew.start(**settings)])
    survivors = [crew.join(under=b.under) for _ in range(2)]
    restart_while_stopped(crew, founder, survivors, trails[1], **settings)


def test_the_trail_of_a_dead_world_holds_up_no_new_job(processes, free_address, trails):
    crew = Crew(processes, free_address, env=trails[0])
    for each in [*crew.found(1), crew.join()]:
        each.process.kill()
        each.wait()
    assert len(trails[1]()) == 1
    assert crew.found(1)[0].steps[0]["step"] == 0
    assert trails[1]() == []


@pytest.mark.parametrize("home", ["rendezvous", "listen"])
def test_a_world_that_formed_while_the_survivors_were_stopped_makes_way(
    processes, free_address, home, trails
):
    crew = Crew(processes, "", env=trails[0])
    settings = {home: free_address, "rank": 0, "size": 1}
    (founder,) = crew.expect([crew.start(**settings)])
    survivor = crew.join(rendezvous=free_address)
    survivor.signal(signal.SIGSTOP)
    founder.process.kill()
    founder.wait()
    for each in trails[1]():  # As in a new container.
        each.unlink()
    younger = [crew.start(**settings), crew.start(rendezvous=free_address)]
    younger[1].wait_for("step")
    survivor.signal(signal.SIGCONT)
    for each in younger:
        assert each.wait() == 1
        assert "Evicted: " in each.stderr
        assert "an older world of this job is still running" in each.stderr
    crew.expect([survivor, crew.start(**settings)])
    crew.hands = [each for each in crew.hands if each not in younger]
    crew.finish()


def test_a_restarted_rendezvous_sends_a_restarted_founder_to_the_survivors(
    crew, processes, free_address
):
    def start_rendezvous():
        command = ["-m", "nexus_trio", "rendezvous", "-n", 1, free_address]
        server = processes.start(*command, env={"NEXUS_TRIO_KEY": KEY})
        assert "listening" in server.stdout.readline()
        return server

    server = start_rendezvous()
    (founder,) = crew.found(1)
    crew.join()
    server.kill()
    server.wait()
    start_rendezvous()
    restart(crew, founder, rank=0, size=1)
    crew.finish()


def test_a_lone_founder_that_was_evicted_does_not_begin_its_run_again(processes, free_address):
    async def main():
        from support import crew

        state = {}
        try:
            await crew.work(state)
        except Evicted:
            await crew.work(state, Config(timeout=0.1))

    crew = Crew(processes, "", stall_timeout=1)
    (founder,) = crew.expect([crew.start([main], listen=free_address)])
    others = [crew.join(rendezvous=free_address) for _ in range(2)]
    crew.remove(founder, signal.SIGSTOP)
    for each in others:
        each.signal(signal.SIGSTOP)  # So that no beacon calls.
    founder.signal(signal.SIGCONT)
    assert (founder.wait(), len(founder.said("address"))) == (1, 1)
    assert "it was cut off from the other members of its run" in founder.stderr


def test_a_job_whose_every_process_has_died_starts_afresh(crew):
    for each in crew.found(2):
        each.process.kill()
        each.wait()
    again = crew.found(2)
    assert again[0].steps[0]["step"] == 0


async def test_a_beacon_leaves_no_thread_and_no_descriptor(free_address):
    def beacons():
        return [each for each in threading.enumerate() if each.name == "nexus-trio beacon"]

    config = Config(rendezvous=free_address, rank=0, size=1, key=KEY)
    async with listen_at(config) as bound, open_rendezvous(bound, 1, KEY, beacons=True) as home:
        before = psutil.Process().num_fds()
        async with open_elastic_world(config=config, run=0):
            await until(lambda: len(home.directory._reports) == 2)
            assert len(beacons()) == 1
        assert beacons() == []
        await until(lambda: psutil.Process().num_fds() <= before)


def test_a_forked_child_does_not_keep_a_dead_world_known(crew, processes, free_address):
    async def main():
        from support import crew

        def fork(*_):
            if not os.fork():
                time.sleep(600)
            crew.say(forked=True)

        signal.signal(signal.SIGUSR2, fork)
        await crew.work()

    command = ["-m", "nexus_trio", "rendezvous", "-n", 1, free_address]
    assert "listening" in processes.start(*command, env={"NEXUS_TRIO_KEY": KEY}).stdout.readline()
    (founder,) = crew.found(1, [main])
    founder.signal(signal.SIGUSR2)
    founder.wait_for("forked")
    founder.process.kill()
    founder.wait()
    assert crew.found(1)[0].steps[0]["step"] == 0


def test_a_joiner_waits_for_the_answer_of_a_rank_0_that_computes(processes, free_address):
    """It is told to give up on a silent host much sooner than rank 0 answers."""
    crew = Crew(processes, free_address)
    (founder,) = crew.found(1, [work_and_compute, "outside Python"])
    founder.signal(signal.SIGUSR2)
    founder.wait_for("computing")
    joiner, port = crew.start(unreachable_timeout=0.1), split_address(free_address)[1]

    def calls():
        sockets = psutil.Process(joiner.pid).net_connections("tcp")
        return [each.laddr for each in sockets if each.raddr and each.raddr.port == port]

    wait_until(calls, 60)
    first = calls()
    time.sleep(0.5)
    assert calls() == first
    (processes.folder / "go on").touch()
    crew.expect([founder, joiner])
    crew.finish()


# Launchers


async def work_in_a_file():
    """So that `Hand` can read what a launcher's rank says, and signal it."""
    import sys

    from support import crew

    with open(f"launcher{os.getppid()}.out", "w") as sys.stdout:
        crew.say(pid=os.getpid())
        await crew.work()


class Launchers:
    """One on each host. Each `Hand` of `crew` is the one rank of a launcher, and ends as that."""

    def __init__(self, processes, places, *options, **env):
        self.crew = Crew(processes, "")
        self._processes, self._places, self._env = processes, places, env
        self._options = [f"--hosts={len(places)}", f"--rendezvous={places[0].address}:{PORT}"]
        self._options += options

    def start(self, host, **env):
        env = {f"NEXUS_TRIO_{name.upper()}": value for name, value in (self._env | env).items()}
        return self._processes.start_job(
            1,
            work_in_a_file,
            options=[*self._options, f"--host-rank={host}"],
            under=self._places[host].under,
            env=env | {"NEXUS_TRIO_KEY": KEY},
        )

    def rank_of(self, launcher):
        path = self._processes.folder / f"launcher{launcher.pid}.out"
        wait_until(lambda: path.exists() or launcher.poll() is not None, 60)
        assert path.exists(), finish(launcher).stderr
        path.with_suffix(".err").touch()
        hand = Hand(launcher, path)
        hand.wait_for("pid")
        hand.pid = hand.said("pid")[0]["pid"]
        hand.signal = lambda number: os.kill(hand.pid, number)
        self.crew.hands.append(hand)
        return hand

    def found(self, **env_of_host_0):
        started = [self.start(0, **env_of_host_0), *map(self.start, range(1, len(self._places)))]
        return list(self.crew.expect(list(map(self.rank_of, started))))

    def restart(self, host, hand, number):
        hand.process.send_signal(number)
        hand.wait()
        survivors = [each for each in self.crew.members if each is not hand]
        return self.crew.expect([*survivors, self.rank_of(self.start(host))])[-1]


@pytest.mark.parametrize(
    ("size", "number", "env"),
    [(2, signal.SIGTERM, {}), (3, signal.SIGTERM, {"job": "named"}), (3, signal.SIGKILL, {})],
)
def test_a_rolling_restart_of_every_launcher_keeps_the_state(hosts, processes, size, number, env):
    """Of two, each outlives the other only by a proof that reaches a restarted launcher."""
    launchers = Launchers(processes, hosts.add(size), f"--min={size - 1}", **env)
    hands = launchers.found()
    for host in [*range(1, size), 0, 1]:
        hands[host] = launchers.restart(host, hands[host], number)
    launchers.crew.finish()


def test_a_closed_connection_between_launchers_ends_no_rank(hosts, processes):
    a, _ = places = hosts.add(2)
    ports = [(29500 + each, 29600 + each) for each in range(2)]  # Of the rank, and the launcher.
    proxies = [
        processes.start(proxy.__file__, front, a.address, back, 600, under=a.under)
        for front, back in ports
    ]
    assert [each.stdout.readline() for each in proxies] == ["up\n"] * 2
    launchers = Launchers(processes, places, "--grace=0")
    hands = launchers.found(listen=f"{a.address}:29600", advertise=f"{a.address}:29500")
    proxies[1].kill()
    for each in hands:
        assert "lost touch with the launcher of host" in each.process.stderr.readline()
    launchers.crew.expect(hands)
    launchers.crew.finish()
    assert [each.process.stderr.read() for each in hands] == ["", ""]


def test_a_launcher_fails_if_its_ranks_cannot_go_on_without_a_lost_one(hosts, processes):
    launchers = Launchers(processes, hosts.add(2), "--min=1", unreachable_timeout="1")
    first, second = launchers.found()
    first.process.kill()
    result = finish(second.process)
    assert (result.returncode, "the job failed, first on rank 1" in result.stderr) == (1, True)
