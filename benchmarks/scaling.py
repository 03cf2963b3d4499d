"""Counts each collective's steps and bytes on simulated ranks, and checks them against its claims.

python benchmarks/scaling.py [--ranks 4 16 64 256] [--topology hypercube]

The counts are the same on any machine. It exits with 1 if one departs from its claim.
"""

import argparse
import gc
import math
import re
import sys
from collections import defaultdict, deque
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import trio

import nexus_collectives as c
from nexus_trio import Communicator, Config, open_world
from nexus_trio.lowlevel import MAX_PAYLOAD, Array
from nexus_trio.testing import open_simulation

LAYOUT = 112  # Bytes that describe one array to another rank.


class Case(NamedTuple):
    """`steps` and `sent` are claims, for p ranks, arrays of n bytes and layouts of L."""

    name: str
    run: Callable[[Any, Array], Awaitable[object]]
    steps: str
    sent: str
    n: int = 1024  # On 256 ranks: an element for each, and all together still fit one chunk.


def cases(p: int, sparse: bool) -> list[Case]:
    def all_reduce(algorithm: str, steps: str, sent: str) -> Case:
        run = partial(c.all_reduce, algorithm=algorithm)
        return Case(f"`all_reduce`, `{algorithm}`", run, steps, sent)

    few = p <= 8 and not sparse
    large = 2 * MAX_PAYLOAD // p
    chains = [
        Case("`broadcast`, large", c.broadcast, "2(p - 1)", "n", p * MAX_PAYLOAD),
        Case("`reduce`, large", c.reduce, "2(p - 1)", "n", p * MAX_PAYLOAD),
    ]
    return [
        all_reduce("recursive_doubling", "log p", "n log p"),
        all_reduce("halving_doubling", "2 log p", "2n(p - 1)/p"),
        all_reduce("ring", "2(p - 1)", "2n(p - 1)/p"),
        all_reduce("direct", "2", "2n(p - 1)/p"),
        all_reduce("ordered", "2", "2n(p - 1)/p"),
        Case("`barrier`", lambda comm, x: c.barrier(comm), "2 log p" if sparse else "log p", "0"),
        Case("`broadcast`", c.broadcast, "2 log p", "n log p"),
        Case("`reduce`", c.reduce, "2 log p", "n"),
        Case("`reduce_scatter`", c.reduce_scatter, "1", "n(p - 1)/p"),
        Case("`scan`", c.scan, "3 log p" if sparse else "2 log p", "n log p"),
        Case(
            "`scan`, large",
            c.scan,
            "p - 1 + " + ("2 log p" if sparse else "log p"),
            "n",
            MAX_PAYLOAD + 4,
        ),
        Case("`all_gather`", c.all_gather, "2" if few else "2 log p", "(n + L)(p - 1)"),
        Case(
            "`all_gather`, large",
            c.all_gather,
            "2" if few else "log p + p - 1",
            "(n + L)(p - 1)",
            large,
        ),
        Case("`gather`", c.gather, "log p + 1" if few else "2 log p", "np/2 + L(p - 1)"),
        Case("`gather`, large", c.gather, "2" if few else "log p + 1", "n + L(p - 1)", large),
        Case(
            "`scatter`", lambda comm, x: c.scatter(comm, [x] * p), "2 log p", "n(p - 1) + Lp log p"
        ),
        Case("`all_to_all`", lambda comm, x: c.all_to_all(comm, [x] * p), "2", "(n + L)(p - 1)"),
        *(chains if not sparse and p <= 16 else []),  # On more ranks they take gigabytes.
    ]


def evaluate(claim: str, p: int, n: int) -> float:
    """The value of a claim, in which factors stand side by side."""
    terms = claim.replace(" log p", "g").replace("log p", "g")
    product = re.sub(r"(?<=[\w)])(?=[a-zL(])", "*", terms)
    return float(eval(product, {"p": p, "n": n, "L": LAYOUT, "g": math.log2(p)}))


class Meter:
    """Stands in for a communicator and for its one call, and counts what passes.

    A chunk is one step further on than the furthest that its sender had received. `under_way` has
    that number for each chunk between two ranks, and is shared by all ranks.
    """

    def __init__(self, comm: Communicator, under_way: dict[tuple[int, int], deque[int]]) -> None:
        self.steps = self.sent = 0
        self._inner: Any = comm
        self._under_way = under_way

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    @asynccontextmanager
    async def open_call(self, tag: int) -> AsyncIterator["Meter"]:
        async with self._inner.open_call(tag) as self._inner:
            yield self

    async def send(self, chunk: Array, *dests: int) -> None:
        for dest in dests:
            self._under_way[self.rank, dest].append(self.steps + 1)
            self.sent += chunk.nbytes
        await self._inner.send(chunk, *dests)

    async def recv(self, source: int, like: Array) -> Array:
        return (await self.recv_each([source], [like]))[0]

    async def recv_each(self, sources: Sequence[int], likes: Sequence[Array]) -> list[Array]:
        chunks: list[Array] = await self._inner.recv_each(sources, likes)
        for source in sources:
            self.steps = max(self.steps, self._under_way[source, self.rank].popleft())
        return chunks


class Count(NamedTuple):
    """Each is the most on any rank."""

    steps: int
    sent: int
    carried: int  # With what the rank relays for others.


async def measure(p: int, topology: str) -> list[tuple[Case, Count]]:
    every = cases(p, topology != "full_mesh")
    under_way: dict[tuple[int, int], deque[int]] = defaultdict(deque)

    async def on_the_links(comm: Communicator) -> int:
        await c.barrier(comm)
        total = sum(peer.bytes_sent for peer in comm.stats().values() if peer.transport != "relay")
        await c.barrier(comm)
        return total

    async def main() -> list[Count]:
        counts = []
        async with open_world(Config(topology=topology)) as comm:
            before = await on_the_links(comm)
            for case in every:
                meter = Meter(comm, under_way)
                await case.run(meter, np.ones(case.n // 4, np.float32))
                after = await on_the_links(comm)
                counts.append(Count(meter.steps, meter.sent, after - before))
                before = after
        return counts

    async with open_simulation() as sim:
        results = await sim.run(p, main)
    for result in results:
        if isinstance(result, BaseException):
            raise result
    most = np.max(results, axis=0).tolist()
    return [(case, Count(*row)) for case, row in zip(every, most, strict=True)]


def departures(p: int, case: Case, count: Count) -> list[str]:
    return [
        f"{case.name} on {p} ranks: {counted} {what}, but {claim} is {claimed:g}"
        for what, counted, claim in [
            ("steps", count.steps, case.steps),
            ("bytes", count.sent, case.sent),
        ]
        if counted != (claimed := evaluate(claim, p, case.n))
    ]


def print_tables(columns: dict[int, list[tuple[Case, Count]]]) -> None:
    sizes = " | ".join(f"p = {p}" for p in columns)
    for title, claim, cell in [
        ("Steps", "steps", lambda case, count: f"{count.steps}"),
        (
            "Bytes ÷ n",
            "sent",
            lambda case, count: f"{count.sent / case.n:.1f} ({count.carried / case.n:.1f})",
        ),
    ]:
        print(f"| {title} | Claim | {sizes} |\n|---|---|{'---:|' * len(columns)}")
        for row in zip(*columns.values(), strict=False):
            last = row[-1][0]
            cells = [
                last.name,
                getattr(last, claim).replace("-", "\N{MINUS SIGN}"),
                *(cell(*each) for each in row),
            ]
            print(f"| {' | '.join(cells)} |")
        print()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--ranks",
        nargs="+",
        type=int,
        default=[4, 16, 64, 256],
        choices=[2**k for k in range(2, 9)],
    )
    parser.add_argument("--topology", default="hypercube", choices=["hypercube", "full_mesh"])
    options = parser.parse_args()
    gc.set_threshold(100_000)  # Hundreds of ranks in one heap make each collection slow.
    columns = {p: trio.run(measure, p, options.topology) for p in options.ranks}
    print_tables(columns)
    wrong = [line for p, rows in columns.items() for row in rows for line in departures(p, *row)]
    sys.exit("\n".join(wrong) or 0)


if __name__ == "__main__":
    main()
