"""Each rank adds its number to an array: nexus-trio run -n 4 examples/hello.py"""

import numpy as np
import trio

from nexus_collectives import all_reduce
from nexus_trio import open_world


async def main() -> None:
    async with open_world() as comm:
        x = np.full(4, comm.rank + 1.0)
        await all_reduce(comm, x)
        print(comm.rank, x)


trio.run(main)
