"""Kills, removes or adds a rank of an elastic world every 0.5 to 2 s, and checks every result.

Each rank checks each all-reduce, and folds it into a digest of the job's whole history, which must
be the same everywhere. At first any rank may go, and rank 0 most often. After a third of the time
the two oldest are spared, and their memory and descriptors are shown as they age.

It exits with 1 on a wrong value, on a hang, and if a process ends unasked. Settings such as
NEXUS_TRIO_TRANSPORTS and NEXUS_TRIO_TOPOLOGY are passed on to the ranks.
"""

import os
import random
import secrets
import signal
import subprocess
import sys
import time
import zlib
from collections import Counter

import attrs
import click
import msgspec
import numpy as np
import psutil
import trio

from nexus_collectives import all_reduce
from nexus_elastic import open_elastic_world
from nexus_trio import Communicator

FEWEST, MOST = 2, 6
LENGTHS = (1, 1000, 2**17)  # Up to 1 MiB.
STEPS_PER_REPORT = 50
HANG = 45  # Seconds. By then the ranks have said what they wait for.
SAMPLES = 10


class Report(msgspec.Struct):
    step: int
    digest: int
    rank: int
    address: str
    longest_step: float


# A rank


def weight(member_id: int, step: int) -> int:
    return (member_id + 1) * (step + 1) % 1_000_003


async def add(comm: Communicator, step: int) -> int:
    ramp = np.arange(1, 1 + LENGTHS[step % len(LENGTHS)])
    total = await all_reduce(comm, ramp * weight(comm.members[comm.rank].id, step))
    if not np.array_equal(total, ramp * sum(weight(each.id, step) for each in comm.members)):
        raise ArithmeticError(f"step {step} has a wrong value")
    return int(total[0])


async def be_a_rank() -> None:
    state = {"step": 0, "digest": 0, "ballast": np.ones(2**20)}
    async with open_elastic_world(state) as world:
        signals: list[int] = []
        signal.signal(signal.SIGTERM, lambda number, _: signals.append(number))
        epoch, longest = None, 0.0
        while True:
            if signals:
                world.request_leave()
            began = time.monotonic()
            total = await world.step(add, state["step"])
            longest = max(longest, time.monotonic() - began)
            state["digest"] = zlib.crc32(total.to_bytes(8), state["digest"])
            state["step"] += 1
            if state["step"] % STEPS_PER_REPORT == 0 or world.epoch != epoch:
                epoch, rank = world.epoch, world.comm.rank
                report = Report(state["step"], state["digest"], rank, world.address, longest)
                print(msgspec.json.encode(report).decode(), flush=True)


# The judge


@attrs.define(eq=False)
class Rank:
    process: trio.Process
    heard: float = attrs.Factory(time.monotonic)
    report: Report | None = None  # The latest. It has none until it is a member.
    expected_code: int | None = None


class Churn:
    def __init__(self, nursery: trio.Nursery, seed: int) -> None:
        self.events: Counter[str] = Counter()
        self.digests: dict[int, int] = {}
        self.longest_step = 0.0
        self.spared: list[Rank] = []
        self.ranks: list[Rank] = []  # Those whose process runs.
        self._nursery = nursery
        self._dice = random.Random(seed)
        self._key = secrets.token_hex()

    @property
    def members(self) -> list[Rank]:
        """By rank, without those that have been told to go."""
        staying = [each for each in self.ranks if each.report and each.expected_code is None]
        return sorted(staying, key=lambda each: each.report.rank)

    async def start(self) -> None:
        """The first founds a world of one, and all others join."""
        doors = [each.report.address for each in self.members]
        self._dice.shuffle(doors)
        settings = {"KEY": self._key, "DETECT": "0", "RENDEZVOUS": ",".join(doors)}
        process = await trio.lowlevel.open_process(
            [sys.executable, __file__, "--be-a-rank"],
            env=os.environ | {f"NEXUS_TRIO_{name}": value for name, value in settings.items()},
            stdout=subprocess.PIPE,
        )
        self.ranks.append(rank := Rank(process))
        self._nursery.start_soon(self._follow, rank)

    async def grow_to(self, size: int) -> None:
        while len(self.members) < size:
            if len(self.ranks) == len(self.members):
                await self.start()
            await trio.sleep(0.05)

    async def disturb(self) -> None:
        while True:
            await trio.sleep(self._dice.uniform(0.5, 2))
            members = self.members
            victims = [each for each in self.ranks if each.expected_code is None]
            has_room = len(victims) < MOST
            victims = [each for each in victims if each not in self.spared]
            if has_room and (len(members) <= FEWEST or self._dice.random() < 0.55):
                self.events["started"] += 1
                await self.start()
            elif len(members) > FEWEST:
                self._remove(self._dice.choice(victims + [members[0]] * (not self.spared)))

    def _remove(self, rank: Rank) -> None:
        who = "a joiner" if not rank.report else "rank 0" if rank is self.members[0] else "another"
        leaves = rank.report is not None and self._dice.random() < 0.2
        self.events[f"{'asked to leave' if leaves else 'killed'}, {who}"] += 1
        rank.expected_code = 0 if leaves else -signal.SIGKILL
        rank.process.send_signal(signal.SIGTERM if leaves else signal.SIGKILL)

    async def _follow(self, rank: Rank) -> None:
        try:
            async with rank.process.stdout as output:
                rest = b""
                async for data in output:
                    *lines, rest = (rest + data).split(b"\n")
                    for line in lines:
                        self._hear(rank, msgspec.json.decode(line, type=Report))
            if (code := await rank.process.wait()) != rank.expected_code:
                raise click.ClickException(f"pid {rank.process.pid} has ended with {code}")
        finally:
            self.ranks.remove(rank)
            rank.process.kill()

    def _hear(self, rank: Rank, report: Report) -> None:
        # A rank's latest step does not count yet: if it is killed, the others may repeat that one.
        if (last := rank.report) and self.digests.setdefault(last.step, last.digest) != last.digest:
            raise click.ClickException(f"the ranks' histories differ at step {last.step}")
        rank.report, rank.heard = report, time.monotonic()
        self.longest_step = max(self.longest_step, report.longest_step)

    async def watch_for_hangs(self) -> None:
        while True:
            await trio.sleep(1)
            if hung := [r.process.pid for r in self.ranks if time.monotonic() - r.heard > HANG]:
                raise click.ClickException(f"a hang: no step for {HANG} s on the pids {hung}")


def print_row(*cells: object) -> None:
    print(f"| {' | '.join(f'{cell:>13}' for cell in cells)} |", flush=True)


async def show_ageing(churn: Churn, seconds: float) -> None:
    """Memory is what no other process shares. Descriptors and mappings go with the size."""
    print_row("seconds", "events", "steps", "processes", "MiB", "descriptors", "shared maps")
    print_row(*["---:"] * 7)
    began = trio.current_time()
    for sample in range(SAMPLES + 1):
        await trio.sleep_until(began + sample * seconds / SAMPLES)
        pair = [psutil.Process(each.process.pid) for each in churn.spared]
        memory = [each.memory_info() for each in pair]
        print_row(
            round(trio.current_time() - began),
            churn.events.total(),
            max(churn.digests, default=0),
            len(churn.ranks),
            ", ".join(f"{(each.rss - each.shared) / 2**20:.1f}" for each in memory),
            ", ".join(str(each.num_fds()) for each in pair),
            ", ".join(str(sum("memfd" in m.path for m in p.memory_maps(False))) for p in pair),
        )


async def run(seconds: float, seed: int) -> None:
    async with trio.open_nursery() as nursery:
        churn = Churn(nursery, seed)
        nursery.start_soon(churn.watch_for_hangs)
        await churn.grow_to(4)
        nursery.start_soon(churn.disturb)
        await trio.sleep(seconds / 3)
        churn.spared = churn.members[:2]
        await show_ageing(churn, seconds * 2 / 3)
        nursery.cancel_scope.cancel()
    print(f"\n{max(churn.digests):,} steps with no wrong value and no hang.")
    print(f"The longest took {churn.longest_step * 1000:,.0f} ms.")
    for event, count in sorted(churn.events.items()):
        print(f"{count:5} {event}")


@click.command(help=__doc__)
@click.option("--seconds", type=click.FloatRange(min=1), default=600, show_default=True)
@click.option("--seed", default=0, show_default=True, help="For the choice of events.")
@click.option("--be-a-rank", "is_rank", is_flag=True, hidden=True)
def main(seconds: float, seed: int, is_rank: bool) -> None:
    if is_rank:
        return trio.run(be_a_rank)
    try:
        return trio.run(run, seconds, seed)
    except* click.ClickException as failures:
        raise failures.exceptions[0] from None


if __name__ == "__main__":
    main()
