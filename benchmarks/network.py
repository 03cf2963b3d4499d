"""Times one-way transfers between two processes on loopback, at the receiver.

    python benchmarks/network.py [--rounds N] [--scale X] [--only quic|tcp]

Each figure is the median of interleaved rounds, and each round starts both processes anew. The
clock runs from the end of a warm-up, which is a tenth of the transfer, to the last byte. A
datagram of 1,472 bytes is the largest that an MTU of 1,500 carries.

A ratio is to the first row of its group. The one in brackets is to the same code on aioquic.
"""

import argparse
import asyncio
import os
import secrets
import socket
import statistics
import subprocess
import sys
import time
from typing import NamedTuple

import aioquic.asyncio
import numpy as np
import trio

from nexus_transports import quic
from nexus_transports.quic._libraries import machine_on, obstacle
from nexus_trio import Config, open_world

HOST = "127.0.0.1"
MiB = 2**20
DATAGRAMS = {1472: 40 * MiB, 16_383: 300 * MiB}  # With the bytes that aioquic sends at that size.
QH3_BYTES = 600 * MiB
TCP_BYTES = 2000 * MiB


class Case(NamedTuple):
    way: str
    library: str
    datagram: int
    total: int


class Meter:
    def __init__(self, total: int) -> None:
        self.total = total
        self.count = 0
        self.start: tuple[int, float, float] | None = None

    def add(self, count: int) -> bool:
        """Return whether more is to come. At the end, print bytes per second and per CPU second."""
        self.count += count
        if self.start is None and self.count >= self.total // 10:
            self.start = (self.count, time.perf_counter(), time.process_time())
        if self.count < self.total:
            return True
        before, wall, cpu = self.start
        moved = self.count - before
        print(moved / (time.perf_counter() - wall), moved / (time.process_time() - cpu))
        return False


async def with_asyncio(case: Case, receiving: bool, port: int) -> None:
    configuration = machine_on(case.library).anonymous_configuration(
        is_client=not receiving, max_datagram_size=case.datagram
    )
    if receiving:
        streams = asyncio.Queue()
        await aioquic.asyncio.serve(
            HOST, port, configuration=configuration, stream_handler=lambda *s: streams.put_nowait(s)
        )
        print("ready", flush=True)
        (reader, writer), meter = await streams.get(), Meter(case.total)
        while meter.add(len(await reader.read(MiB))):
            pass
        writer.write_eof()
        await asyncio.sleep(0.1)  # It has no way to wait until that has arrived.
        return
    async with aioquic.asyncio.connect(HOST, port, configuration=configuration) as client:
        reader, writer = await client.create_stream()
        for _ in range(case.total // MiB):
            writer.write(bytes(MiB))
            await writer.drain()
        await reader.read()
        writer.close()


async def with_streams(case: Case, receiving: bool, port: int) -> None:
    configuration = machine_on(case.library).anonymous_configuration(is_client=not receiving)
    options = quic.QuicOptions(max_datagram=case.datagram)
    if receiving:
        async with quic.listen(HOST, port, configuration, options) as listener:
            print("ready", flush=True)
            stream, meter = await (await listener.accept()).accept_stream(), Meter(case.total)
            while meter.add(len(await stream.receive_some())):
                pass
        return
    async with quic.connect(HOST, port, configuration, options) as connection:
        stream = await connection.open_stream()
        for _ in range(case.total // MiB):
            await stream.send_all(bytes(MiB))


async def with_world(case: Case, receiving: bool, port: int) -> None:
    config = Config(
        rendezvous=f"{HOST}:{port}",
        size=2,
        rank=0 if receiving else 1,
        transports="quic" if case.library else "tcp",
        encrypt=case.way != "plain tcp",
    )
    if receiving:
        print("ready", flush=True)
    x, meter = np.ones(MiB, np.uint8), Meter(case.total)
    async with open_world(config) as comm:
        for _ in range(case.total // MiB):
            if receiving:
                await comm.recv_into(x, 1)
                meter.add(x.nbytes)
            else:
                await comm.send(x, 0)


def run_end(role: str, port: str, way: str, library: str, datagram: str, total: str) -> None:
    arguments = (Case(way, library, int(datagram), int(total)), role == "receiver", int(port))
    if way == "asyncio":
        asyncio.run(with_asyncio(*arguments))
    else:
        trio.run(with_streams if way == "streams" else with_world, *arguments)


def measure(case: Case) -> list[float]:
    env = os.environ | {"NEXUS_TRIO_KEY": secrets.token_hex(16)}
    env["NEXUS_TRIO_QUIC_MAX_DATAGRAM"] = str(case.datagram or "")
    env["NEXUS_TRIO_QUIC_LIBRARY"] = case.library
    with socket.socket() as holder:
        holder.bind((HOST, 0))
        port = holder.getsockname()[1]

    def command(role: str) -> list[str]:
        return [sys.executable, __file__, "--end", role, *map(str, (port, *case))]

    with subprocess.Popen(command("receiver"), env=env, stdout=subprocess.PIPE) as receiver:
        try:
            receiver.stdout.readline()
            subprocess.run(command("sender"), env=env, check=True, timeout=300)
            return [float(each) / 1e6 for each in receiver.communicate(timeout=30)[0].split()]
        finally:
            receiver.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--scale", type=float, default=1.0, help="a factor for the bytes sent")
    parser.add_argument("--only", choices=["quic", "tcp"])
    parser.add_argument("--end", nargs=6, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.end:
        run_end(*options.end)
        return

    def group(ways: list[str], library: str, datagram: int, total: int) -> list[Case]:
        total = max(int(total * options.scale) // MiB, 2) * MiB
        return [Case(way, library, datagram, total) for way in ways]

    groups = []  # The first of each is the baseline.
    if options.only != "tcp":
        if problem := obstacle("qh3"):
            print(problem, file=sys.stderr)
        groups += [
            group(["asyncio", "streams", "world"], "aioquic", size, total)
            + group([] if problem else ["streams", "world"], "qh3", size, QH3_BYTES)
            for size, total in DATAGRAMS.items()
        ]
    if options.only != "quic":
        groups.append(group(["plain tcp", "encrypted tcp"], "", 0, TCP_BYTES))
    rounds = {case: [] for cases in groups for case in cases}
    for _ in range(options.rounds):
        for case, results in rounds.items():
            results.append(measure(case))

    medians = {
        case: list(map(statistics.median, zip(*results, strict=True)))
        for case, results in rounds.items()
    }
    print(f"{'':16}{'datagram':>9}{'MB/s':>9}{'ratio':>7}{'MB per receiver CPU s':>32}{'ratio':>7}")
    for cases in groups:
        on_aioquic = {case.way: medians[case] for case in cases if case.library == "aioquic"}
        for case in cases:
            line = f"{f'{case.library} {case.way}'.strip():16}{case.datagram or '':>9}"
            for column, (width, rate) in enumerate(zip((9, 23), medians[case], strict=True)):
                line += f"{rate:{width}.1f}{rate / medians[cases[0]][column]:7.2f}"
                twin = case.library == "qh3" and on_aioquic[case.way][column]
                line += f" ({rate / twin:.2f})".ljust(9) if twin else " " * 9
            print(line.rstrip())


if __name__ == "__main__":
    main()
