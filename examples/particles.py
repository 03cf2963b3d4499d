"""Particles drift through a periodic box, which is cut into a slab for each rank.

    nexus-trio run -n 4 examples/particles.py

Each particle is one record of an array. After every step, those that have left a slab go to the
rank that owns their new place. The result is the same on any number of ranks.
"""

import hashlib
from dataclasses import dataclass

import numpy as np
import trio
from numpy.typing import NDArray

from nexus_collectives import all_reduce_value, all_to_all, gather, scatter
from nexus_trio import Communicator, open_world, register_type

Particles = NDArray[np.void]

PARTICLE = np.dtype(
    [("id", "i8"), ("species", "U2"), ("position", "f8", (3,)), ("velocity", "f8", (3,))]
)
COUNT, STEPS, DT = 20_000, 50, 0.01


@register_type
@dataclass(frozen=True, order=True)
class Fastest:
    speed: float
    id: int
    species: str


def create() -> Particles:
    dice, particles = np.random.default_rng(0), np.empty(COUNT, PARTICLE)
    particles["id"], particles["species"] = range(COUNT), dice.choice(["H", "He"], COUNT)
    particles["position"], particles["velocity"] = (
        dice.random((COUNT, 3)),
        dice.normal(size=(COUNT, 3)),
    )
    return particles


def by_slab(particles: Particles, slabs: int) -> list[Particles]:
    owners = (particles["position"][:, 0] * slabs).astype(int) % slabs
    return [particles[owners == slab] for slab in range(slabs)]


def push(particles: Particles) -> None:
    """A force pulls each towards the middle of the box."""
    particles["velocity"] += DT * (0.5 - particles["position"])
    particles["position"] = (particles["position"] + DT * particles["velocity"]) % 1


def find_fastest(particles: Particles) -> Fastest:
    if not len(particles):
        return Fastest(0.0, -1, "")
    speeds = np.linalg.norm(particles["velocity"], axis=1)
    best = particles[speeds.argmax()]
    return Fastest(float(speeds.max()), int(best["id"]), str(best["species"]))


async def simulate(comm: Communicator) -> None:
    mine = await scatter(comm, by_slab(create(), comm.size) if comm.rank == 0 else None)
    for _ in range(STEPS):
        push(mine)
        mine = np.concatenate(await all_to_all(comm, by_slab(mine, comm.size)))
    print(f"rank {comm.rank} holds {len(mine)} particles")

    fastest = await all_reduce_value(comm, find_fastest(mine), max)
    if (slabs := await gather(comm, mine)) is not None:
        everything = np.sort(np.concatenate(slabs), order="id")
        checksum = hashlib.sha256(everything.tobytes()).hexdigest()[:12]
        print(f"{len(everything)} particles, checksum {checksum}, {fastest}")


async def main() -> None:
    async with open_world() as comm:
        await simulate(comm)


if __name__ == "__main__":
    trio.run(main)
