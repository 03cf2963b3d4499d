"""An elastic world of real processes, which a test starts, kills and watches from outside.

Run as a program, this file is one member. It takes steps until it is told to end, and prints each
that it has committed. SIGTERM makes it leave, and SIGUSR1 ends the job.
"""

import json
import os
import signal
from contextlib import asynccontextmanager

import numpy as np
import trio

from nexus_collectives import all_reduce
from nexus_elastic import open_elastic_world
from nexus_transports.shm import ShmTransport
from nexus_transports.tcp import TcpTransport
from nexus_trio import Config
from support import KEY, wait_until
from support.transports import UnixTransport

LENGTH = 4_000  # Long enough to need several datagrams, and a slot of shared memory.
PATIENCE = 60


def share(pid, step):
    return pid * (step + 1) % 1_000_003


def say(**entry):
    print(json.dumps(entry), flush=True)


async def add_shares(comm, step, wishes):
    await trio.sleep(0.02)
    x = np.full(LENGTH, share(os.getpid(), step))
    x[0] = signal.SIGUSR1 in wishes
    await all_reduce(comm, x)
    assert (x[1:] == x[1]).all()
    return int(x[1]), bool(x[0])


async def work(state=None, config=None, **options):
    wishes = set()
    for number in (signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, lambda number, _: wishes.add(number))
    state = {} if state is None else state
    state.update(step=0, sum=0, over=False)
    async with open_elastic_world(state, config=config, **options) as world:
        say(address=world.address)
        while not state["over"]:
            if signal.SIGTERM in wishes:
                world.request_leave()
            total, state["over"] = await world.step(add_shares, state["step"], wishes)
            state["sum"] += total
            comm = world.comm
            say(
                step=state["step"],
                total=total,
                sum=state["sum"],
                pids=[member.pid for member in comm.members],
                ids=[member.id for member in comm.members],
                rank=comm.rank,
                links=sorted({each.transport for each in comm.stats().values()}),
            )
            state["step"] += 1
    say(left=world.left)


def tapped(name, *, on_send=lambda size: None, on_read=lambda size: None):
    """The settings for a transport that tells of each frame, once it has sent or read it."""

    class TappedLink:
        """The executor cannot use it, so every frame passes through here."""

        def __init__(self, link):
            self._link = link

        def __getattr__(self, name):
            return getattr(self._link, name)

        def send(self, head, payload):
            if sent := self._link.send(head, payload):
                on_send(len(payload))
            return sent

        def release(self):
            on_read(len(self._link.peek()[1]))
            self._link.release()

    class Tapped({"shm": ShmTransport, "tcp": TcpTransport}[name]):
        @asynccontextmanager
        async def open_link(self, stream, *, dialed):
            async with super().open_link(stream, dialed=dialed) as link:
                yield TappedLink(link)

    return Config(transports=[Tapped])


def signal_after(limit, number=signal.SIGKILL):
    """A tap that signals this process once it has seen that many bytes in large frames."""
    seen = 0

    def tap(size):
        nonlocal seen
        before, seen = seen, seen + size * (size > 8 * LENGTH)
        if before < limit <= seen:
            signal.raise_signal(number)

    return tap


class Hand:
    """One process of a `Crew`."""

    def __init__(self, process, path):
        self.process = process
        self.pid = process.pid
        self.signal = process.send_signal
        self._path = path
        self._entries = []

    def said(self, key):
        whole_lines = self.stdout.split("\n")[:-1]
        self._entries += map(json.loads, whole_lines[len(self._entries) :])
        return [entry for entry in self._entries if key in entry]

    @property
    def steps(self):
        return self.said("step")

    @property
    def address(self):
        self.wait_for("address")
        return self.said("address")[0]["address"]

    @property
    def stdout(self):
        return self._path.read_text()

    @property
    def stderr(self):
        return self._path.with_suffix(".err").read_text()

    def wait_for(self, key, condition=lambda entry: True):
        def has_said():
            code = self.process.poll()
            found = any(map(condition, self.said(key)))
            assert found or code is None, f"it has ended with {code}:\n{self.stderr}"
            return found

        wait_until(has_said, PATIENCE)

    def wait(self):
        return self.process.wait(PATIENCE)


class Crew:
    """Each of `settings` is a field of `Config`, and sets its variable for every process."""

    def __init__(self, processes, rendezvous, *, env=None, **settings):
        self.hands = []
        self.members = []  # Those that should be in the world, by rank.
        self._processes = processes
        self._env = env or {}
        self._settings = {"key": KEY, "rendezvous": rendezvous} | settings

    def start(self, program=(), *, under=(), **settings):
        """`program` is a function and its arguments, to be run in place of `work`."""
        settings = self._settings | settings
        env = {f"NEXUS_TRIO_{name.upper()}": str(value) for name, value in settings.items()}
        script = self._processes.script(*program) if program else __file__
        path = self._processes.folder / f"hand{len(self.hands)}.out"
        with path.open("w") as out, path.with_suffix(".err").open("w") as err:
            process = self._processes.start(
                script, env=self._env | env, under=under, stdout=out, stderr=err
            )
        self.hands.append(hand := Hand(process, path))
        return hand

    def found(self, size, program=()):
        return self.expect([self.start(program, rank=rank, size=size) for rank in range(size)])

    def join(self, program=(), **settings):
        return self.expect([*self.members, self.start(program, **settings)])[-1]

    def remove(self, hand, number=signal.SIGKILL):
        hand.signal(number)
        self.expect([each for each in self.members if each is not hand])

    def expect(self, members):
        """Wait until each of these has committed a new step with all the others, and no more."""
        self.members = list(members)
        pids = [each.pid for each in members]
        latest = max((step["step"] for each in members for step in each.steps), default=-1)
        for each in members:
            each.wait_for("step", lambda step: step["step"] > latest and step["pids"] == pids)
        return members

    def finish(self):
        """End the job, and check all that anyone has committed."""
        self.members[0].signal(signal.SIGUSR1)
        for each in self.members:
            assert each.wait() == 0, each.stderr
            assert each.said("left") == [{"left": False}]
        assert len({each.steps[-1]["step"] for each in self.members}) == 1
        check_history({each.pid: each.steps for each in self.hands}, [m.pid for m in self.members])


def check_history(steps_by_pid, survivors):
    """Only the last step of a process that was lost may be one that the others have repeated."""
    history = {}
    for pid, steps in sorted(steps_by_pid.items(), key=lambda each: each[0] not in survivors):
        numbers = [step["step"] for step in steps]
        assert numbers == list(range(min(numbers, default=0), max(numbers, default=-1) + 1))
        for step in steps:
            assert step["total"] == sum(share(each, step["step"]) for each in step["pids"])
            assert step["pids"][step["rank"]] == pid
            outcome = (step["pids"], step["total"], step["sum"])
            if pid in survivors or step is not steps[-1]:
                assert history.setdefault(step["step"], outcome) == outcome
    totals = [history[number][1] for number in range(len(history))]
    assert history[len(history) - 1][2] == sum(totals)


if __name__ == "__main__":
    plugin = Config(transports=[UnixTransport]) if os.environ.get("STREAM_PLUGIN") else None
    trio.run(work, None, plugin)
