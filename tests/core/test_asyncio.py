"""Programs that run asyncio, or no event loop."""

import asyncio
from functools import partial

import pytest
import trio

from nexus_collectives import all_reduce
from nexus_elastic import open_elastic_world
from nexus_trio import Config, open_blocking_world, open_world, run_local
from nexus_trio.testing import open_simulation

CALLS = {
    "open_world": lambda: open_world().__aenter__(),
    "open_elastic_world": lambda: open_elastic_world().__aenter__(),
    "open_simulation": lambda: open_simulation().__aenter__(),
    "run_local": lambda: run_local(2, all_reduce, 1),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
@pytest.mark.parametrize(
    "run", [asyncio.run, lambda call: call.send(None)], ids=["asyncio", "none"]
)
def test_outside_trio_the_error_names_the_ways_that_work(call, run):
    with pytest.raises(RuntimeError, match=r"to_thread\(trio\.run, main\).*open_blocking_world"):
        run(call())


def test_the_ways_that_the_error_names_work_under_asyncio(free_address):
    config = partial(Config, rendezvous=free_address, size=2)

    async def main():
        async with open_world(config(rank=0)) as comm:
            return await all_reduce(comm, 1)

    async def with_a_blocking_world():
        with open_blocking_world(config(rank=1)) as world:
            return await asyncio.to_thread(world.run, all_reduce, 2)

    async def both():
        return await asyncio.gather(asyncio.to_thread(trio.run, main), with_a_blocking_world())

    assert asyncio.run(both()) == [3, 3]
