"""Ray actors that form a world, and estimate pi together.

    pip install ray
    python examples/ray_actors.py

Ray places the actors and carries the calls to them. What they send each other takes nexus-trio's
own transports: shared memory within a node, and the network between nodes.
"""

import secrets
import socket
from contextlib import ExitStack

import numpy as np
import ray

from nexus_collectives import all_reduce
from nexus_trio import Config, open_blocking_world

SIZE = 4
SAMPLES = 1_000_000


@ray.remote(num_cpus=0)  # So that it fits any machine. Real work would reserve what it uses.
class Worker:
    """Ray's methods are synchronous and the world outlives each call, so it is a blocking one."""

    def __init__(self):
        self._stack = ExitStack()

    def free_address(self):
        host = ray.util.get_node_ip_address()
        with socket.create_server((host, 0)) as probe:
            return f"{host}:{probe.getsockname()[1]}"

    def join(self, **settings):
        self._world = self._stack.enter_context(open_blocking_world(Config(**settings)))
        self._random = np.random.default_rng(self._world.comm.rank)

    def estimate_pi(self):
        x, y = self._random.random((2, SAMPLES))
        inside = np.count_nonzero(x * x + y * y < 1)
        return 4 * self._world.run(all_reduce, inside) / (SAMPLES * self._world.comm.size)

    def leave(self):
        self._stack.close()


def main():
    ray.init()
    workers = [Worker.remote() for _ in range(SIZE)]
    settings = {
        "rendezvous": ray.get(workers[0].free_address.remote()),  # Rank 0 will listen there.
        "size": SIZE,
        "key": secrets.token_urlsafe(32),  # It travels through Ray, so nodes need no key file.
    }
    # Each of these calls waits for all the actors, so start them all before waiting for any.
    ray.get([worker.join.remote(rank=rank, **settings) for rank, worker in enumerate(workers)])
    estimates = ray.get([worker.estimate_pi.remote() for worker in workers])
    ray.get([worker.leave.remote() for worker in workers])
    for rank, estimate in enumerate(estimates):
        print(f"rank {rank}: pi is about {estimate:.4f}")


if __name__ == "__main__":
    main()
