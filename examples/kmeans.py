"""k-means on scikit-learn's handwritten digits, in a world whose ranks may come and go.

    nexus-trio run -n 4 --min 1 examples/kmeans.py --pause 1

While it runs, try `kill -9` on any rank, or `kill`, which makes that rank leave cleanly. To add a
rank, start the script with NEXUS_TRIO_RENDEZVOUS set to an address that a member has printed.

Pixels are whole numbers, so their sums are exact. Whoever takes part in which iteration, the
centres come out the same to the last bit.
"""

import argparse
import functools
import os
import signal
from collections.abc import AsyncIterator
from typing import Any

import numpy as np
import trio
from numpy.typing import NDArray
from sklearn.datasets import load_digits

from nexus_collectives import all_reduce_many
from nexus_elastic import ElasticWorld, open_elastic_world
from nexus_trio import Communicator

Floats = NDArray[np.float64]

CLUSTERS = 10


@functools.lru_cache(maxsize=1)
def load_shard(rank: int, size: int) -> Floats:
    """Loads again whenever the rank or the size has changed."""
    shard: Floats = load_digits().data[rank::size].copy()
    print(f"rank {rank} of {size} has loaded {len(shard)} digits")
    return shard


async def improve(comm: Communicator, centres: Floats) -> Floats:
    """One of Lloyd's iterations. If a rank dies, it runs again with another `comm`."""
    shard = load_shard(comm.rank, comm.size)
    nearest = np.square(shard[:, None] - centres).sum(axis=2).argmin(axis=1)
    belongs = np.eye(CLUSTERS)[nearest].T
    sums, counts = belongs @ shard, belongs.sum(axis=1, keepdims=True)
    await all_reduce_many(comm, [sums, counts])
    return np.divide(sums, counts, out=centres.copy(), where=counts > 0)


async def leave_on_signal(world: ElasticWorld, signals: AsyncIterator[int]) -> None:
    async for _ in signals:
        world.request_leave()


async def cluster(
    world: ElasticWorld, state: dict[str, Any], iterations: int, pause: float
) -> None:
    while state["iteration"] < iterations:
        centres = await world.step(improve, state["centres"])
        moved = np.abs(centres - state["centres"]).max()
        state.update(centres=centres, iteration=state["iteration"] + 1)
        if world.comm.rank == 0:
            print(f"iteration {state['iteration']}: a pixel moved by {moved:.2f} at most")
        await trio.sleep(pause)


async def main(iterations: int, pause: float, save: str | None) -> None:
    state = {"iteration": 0, "centres": load_digits().data[:CLUSTERS].copy()}
    with trio.open_signal_receiver(signal.SIGTERM) as signals:
        async with open_elastic_world(state) as world, trio.open_nursery() as nursery:
            print(f"pid {os.getpid()} is in, and takes joiners at {world.address}")
            nursery.start_soon(leave_on_signal, world, signals)
            await cluster(world, state, iterations, pause)
            nursery.cancel_scope.cancel()
    if world.left:
        print(f"left after iteration {state['iteration']}")
    elif save and world.comm.rank == 0:
        np.save(save, state["centres"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Cluster the handwritten digits.")
    parser.add_argument("--iterations", type=int, default=30)
    parser.add_argument("--pause", type=float, default=0, help="seconds after each iteration")
    parser.add_argument("--save", metavar="FILE.npy", help="where rank 0 writes the centres")
    arguments = parser.parse_args()
    trio.run(main, arguments.iterations, arguments.pause, arguments.save)
