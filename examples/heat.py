"""The heat equation on a plate, cut into strips that swap their edge rows at every step.

nexus-trio run -n 4 examples/heat.py heat.png
"""

import argparse

import numpy as np
import trio
from numpy.typing import NDArray
from PIL import Image

from nexus_collectives import gather, scatter
from nexus_trio import Communicator, open_world

Plate = NDArray[np.float64]

SIDE, STEPS = 240, 600


def initial_plate() -> Plate:
    """A hot ring and a hot spot. The plate's edge is held at zero."""
    y, x = np.mgrid[:SIDE, :SIDE] / SIDE
    ring = np.abs(np.hypot(x - 0.45, y - 0.5) - 0.28) < 0.04
    return (ring | (np.hypot(x - 0.5, y - 0.45) < 0.08)).astype(float)


async def diffuse(comm: Communicator, strip: Plate) -> Plate:
    above = comm.rank - 1 if comm.rank else None
    below = comm.rank + 1 if comm.rank + 1 < comm.size else None
    u = np.pad(strip, 1)  # The outer rows are the halo: the neighbours' edges, or the cold border.
    for _ in range(STEPS):
        await comm.sendrecv(u[1], above, below, out=u[-1])
        await comm.sendrecv(u[-2], below, above, out=u[0])
        around = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]
        u[1:-1, 1:-1] += 0.2 * (around - 4 * u[1:-1, 1:-1])
    return u[1:-1, 1:-1]


def save_picture(plate: Plate, path: str) -> None:
    """From black through red and yellow to white."""
    colors = np.clip(3 * plate[..., None] / plate.max() - np.arange(3), 0, 1)
    Image.fromarray((255 * colors).astype(np.uint8)).save(path)


async def main(path: str) -> None:
    async with open_world() as comm:
        strips = np.array_split(initial_plate(), comm.size) if comm.rank == 0 else None
        strips = await gather(comm, await diffuse(comm, await scatter(comm, strips)))
    if strips is not None:
        plate = np.concatenate(strips)
        save_picture(plate, path)
        print(f"saved {path}; the hottest point is at {plate.max():.12f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Let heat spread over a plate.")
    parser.add_argument("picture", nargs="?", default="heat.png")
    trio.run(main, parser.parse_args().picture)
