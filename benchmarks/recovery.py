"""Times what a failure costs an elastic world.

Four ranks all-reduce in a loop, and one gets SIGKILL, each rank in turn. The time runs
until the last survivor has committed a step without it. Under torchrun it runs until the last of
the four new workers has finished its first all-reduce, on Gloo. The two take turns.

With --hosts, which needs root, the ranks are also spread over two network namespaces with a
launcher in each. With one rank in each, rank 0 is killed, so that the survivor needs the launcher's
proof.

Run it with nothing else running. NEXUS_TRIO_TRANSPORTS is passed on to the ranks.
"""

import os
import secrets
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import TextIO

import click
from namespaces import launchers, open_hosts

RANKS = 4
RANK = str(Path(__file__).with_name("recovery_rank.py"))
NEXUS = [sys.executable, "-m", "nexus_trio", "run", "--no-prefix"]


class Job:
    """Its ranks print their rank, pid and the time whenever they first succeed with new peers."""

    def __init__(self, output: TextIO) -> None:
        self._output = output

    def hear(self, count: int) -> list[tuple[int, int, float]]:
        lines = [self._output.readline().split() for _ in range(count)]
        if not all(lines):
            raise EOFError
        return sorted((int(rank), int(pid), float(when)) for rank, pid, when in lines)

    def time_recovery(self, victim: int, survivors: int, ranks: int = RANKS) -> float:
        pid = self.hear(ranks)[victim][1]
        time.sleep(0.5)
        began = time.monotonic()
        os.kill(pid, signal.SIGKILL)
        return max(when for *_, when in self.hear(survivors)) - began


@contextmanager
def open_job(*commands: list[str]) -> Iterator[Job]:
    env = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    env["NEXUS_TRIO_KEY"] = secrets.token_hex(16)
    reading, writing = os.pipe()
    with tempfile.TemporaryFile("w+") as log, open(reading) as output, ExitStack() as stack:
        with open(writing, "w") as pipe:
            for command in commands:
                launcher = subprocess.Popen(command, env=env, stdout=pipe, stderr=log)
                stack.enter_context(launcher)
                stack.callback(launcher.terminate)
        try:
            yield Job(output)
        except EOFError:
            log.seek(0)
            raise click.ClickException(f"{' '.join(commands[0])} failed:\n{log.read()}") from None


def recover_in_place(victim: int) -> float:
    with open_job([*NEXUS, f"-n{RANKS}", "--min=1", RANK, "nexus-trio"]) as job:
        return job.time_recovery(victim, RANKS - 1)


def recover_between_hosts(per_host: int, victim: int) -> float:
    with open_hosts(2) as hosts:
        commands = launchers(hosts, [*NEXUS, f"-n{per_host}", "--min=1"], [RANK, "nexus-trio"])
        with open_job(*commands) as job:
            return job.time_recovery(victim, 2 * per_host - 1, 2 * per_host)


def restart_under_torchrun(victim: int) -> float:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={RANKS}"]
    command += ["--max-restarts=1", "--master-addr=127.0.0.1", f"--master-port={port}"]
    with tempfile.TemporaryDirectory() as folder, open_job([*command, RANK, "gloo", folder]) as job:
        return job.time_recovery(victim, RANKS)


def print_row(*cells: str) -> None:
    print(f"| {cells[0]:<42} | {' | '.join(f'{cell:>9}' for cell in cells[1:])} |", flush=True)


def show_recovery(rounds: int, torchrun: bool, hosts: bool) -> None:
    ways = {"nexus-trio": recover_in_place}
    if hosts:
        ways["nexus-trio, 2 hosts of 2 ranks"] = partial(recover_between_hosts, 2)
        ways["nexus-trio, 2 hosts of 1 rank, with proof"] = lambda _: recover_between_hosts(1, 0)
    if torchrun:
        ways["torchrun"] = restart_under_torchrun
    times: dict[str, list[float]] = {name: [] for name in ways}
    for index in range(rounds):
        print(f"round {index + 1} of {rounds}", file=sys.stderr)
        for name, way in ways.items():
            times[name].append(way(index % RANKS) * 1000)
    print_row(f"SIGKILL to the next step, {RANKS} ranks, ms", "median", "least", "most")
    print_row("---", *["---:"] * 3)
    for name, each in times.items():
        print_row(name, *(f"{pick(each):,.1f}" for pick in (statistics.median, min, max)))


@click.command(help=__doc__)
@click.option(
    "--rounds", type=click.IntRange(min=1), default=8, show_default=True, help="Of kills."
)
@click.option("--torchrun/--no-torchrun", default=True, show_default=True)
@click.option("--hosts", is_flag=True, help="Also between network namespaces.")
def main(rounds: int, torchrun: bool, hosts: bool) -> None:
    show_recovery(rounds, torchrun, hosts)


if __name__ == "__main__":
    main()
