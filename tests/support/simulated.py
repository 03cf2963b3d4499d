"""What the simulator's tests share."""

import numpy as np
import trio

from nexus_collectives import all_reduce
from nexus_trio import Config, open_world
from nexus_trio.testing import open_simulation


async def simulate(n, main, *args, plan=None, seed=0, hosts=None, **options):
    """Returns the simulation and its results. `plan(sim)` asks for the faults."""
    async with open_simulation(seed, **options) as sim:
        if plan is not None:
            plan(sim)
        return sim, await sim.run(n, main, *args, hosts=hosts)


async def sums(config=None, on_failure="abort"):
    """All-reduces at about 0, 1 and 2 s, and ends at 3 s. Returns the last sum."""
    async with open_world(config, on_failure=on_failure) as comm:
        for _ in range(3):
            total = await all_reduce(comm, np.ones(4))
            await trio.sleep(1)
        return total[0]


def patient(seconds, **settings):
    return Config(timeout=seconds, stall_timeout=seconds, unreachable_timeout=seconds, **settings)
