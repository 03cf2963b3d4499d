"""The job that ``nexus-trio doctor --hostfile`` runs, with one rank on each host."""

import platform
import statistics
import sys
import time
from typing import Any

import trio

from ..._communicator import Communicator
from ..._compiled import native
from ..._config.settings import Config
from ..._errors import NexusError
from ..._operator.observer import Observer
from ..._operator.status import combine
from ..._ungrouped import ungrouped
from ..._world import open_world
from ..tables import new_table, show

_PINGS = 5
_LARGE = 2**20  # Bytes. A path that drops large packets passes small ones.


async def main() -> None:
    with ungrouped():
        async with open_world() as comm:
            facts = [platform.python_version(), native is not None, await _try_links(comm)]
            await comm.send(facts, 0)
            if comm.rank == 0:
                await _report(comm, [await comm.recv(rank) for rank in range(comm.size)])


async def _try_links(comm: Communicator) -> list[list[Any]]:
    """The rank, the transport and the seconds for a round trip of each link."""
    found = []
    for distance in range(1, comm.size):
        ahead, behind = (comm.rank + distance) % comm.size, (comm.rank - distance) % comm.size
        await comm.sendrecv(bytes(_LARGE), ahead, behind, tag=1)
        times = []
        for _ in range(_PINGS):
            began = time.perf_counter()
            await comm.sendrecv(None, ahead, behind, tag=1)
            await comm.sendrecv(None, behind, ahead, tag=2)
            times.append(time.perf_counter() - began)
        found.append([ahead, comm.stats()[ahead].transport, statistics.median(times)])
    return found


async def _report(comm: Communicator, hosts: list[Any]) -> None:
    config = Config()
    answers = combine(await Observer(config.rendezvous, config, patience=5).survey())
    table = new_table("host", "Python", "C modules", "links", "slowest round trip", "status")
    for rank, (python, has_c, links) in zip(answers.ranks, hosts, strict=True):
        transports = ", ".join(sorted({transport for _, transport, _ in links}))
        slowest = max(links, key=lambda link: link[2], default=None)
        table.add_row(
            *(rank.host, python, "built" if has_c else "missing, so it is slower"),
            f"{len(links)} work, over {transports}" if links else "none",
            f"{slowest[2] * 1e3:.2f} ms, to {comm.members[slowest[0]].host}" if slowest else "",
            "answers" if rank.answers else rank.detail,
        )
    show(table)
    if not all(rank.answers for rank in answers.ranks):
        show("\nFor `nexus-trio status`, set NEXUS_TRIO_MONITOR to a port that is open.")
    show(f"\nA job can run on these {comm.size} host(s).")


if __name__ == "__main__":
    try:
        trio.run(main)
    except NexusError as error:
        sys.exit(str(error))
