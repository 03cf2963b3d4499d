"""Pools in the simulator."""

from nexus_elastic import open_pool
from nexus_trio._site import SITE
from nexus_trio.testing import Crashed
from support.simulated import simulate


def who():
    """The number by which faults name this simulated process."""
    return SITE.get().kernel.index


async def succeed(n, main, **options):
    """The results of a job in which no process raises."""
    results = (await simulate(n, main, **options))[1]
    for each in results:
        if isinstance(each, BaseException) and not isinstance(each, Crashed):
            raise each
    return results


async def run_pool(n, handlers, front, *, plan=None, seed=0, **options):
    """Process 0 runs `front`, and then shuts the pool down. Returns its result."""

    async def main():
        async with open_pool(handlers, **options) as pool:
            if who() == 0:
                result = await front(pool)
                pool.shutdown()
                return result
            return await pool.wait_closed()

    return (await succeed(n, main, plan=plan, seed=seed))[0]
