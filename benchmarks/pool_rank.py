"""One process of pool.py. The one that submits prints the seconds for each count of tasks."""

import json
import statistics
import sys
import time
from collections.abc import Callable

BUDGET = 1.0  # Seconds of maps for each count, after the first map.


def empty(item: int) -> int:
    return item


async def async_empty(item: int) -> int:
    return item


def measure(run_map: Callable[[int], list[int]], counts: list[int]) -> None:
    medians = []
    run_map(1000)
    for count in counts:
        times: list[float] = []
        while sum(times) < BUDGET:
            began = time.perf_counter()
            results = run_map(count)
            times.append(time.perf_counter() - began)
            assert results == list(range(count))
        medians.append(statistics.median(times))
    print(json.dumps(medians))


def nexus_trio(mode: str, counts: list[int]) -> None:
    import trio

    from nexus_elastic import open_pool

    async def submit_each(pool, count):
        async def submit(item):
            results[item] = await pool.submit("empty", item)

        results = [None] * count
        async with trio.open_nursery() as nursery:
            for item in range(count):
                nursery.start_soon(submit, item)
        return results

    async def main():
        async with open_pool({"empty": async_empty if mode == "async map" else empty}) as pool:

            def run_map(count):
                if mode == "submit":
                    return trio.from_thread.run(submit_each, pool, count)
                return trio.from_thread.run(pool.map, "empty", range(count))

            if pool.rank == 0:
                await trio.to_thread.run_sync(measure, run_map, counts)
                pool.shutdown()
            await pool.wait_closed()

    trio.run(main)


def mpi(mode: str, counts: list[int]) -> None:
    from mpi4py.futures import MPIPoolExecutor

    def run_map(count):
        chunksize = count // 10 if mode == "chunks" else 1
        return list(executor.map(empty, range(count), chunksize=chunksize))

    with MPIPoolExecutor() as executor:
        measure(run_map, counts)


def ray(mode: str, counts: list[int]) -> None:
    import ray

    class Actor:
        def empty(self, item):
            return item

    ray.init(num_cpus=2, include_dashboard=False, log_to_driver=False, _node_ip_address="127.0.0.1")
    if mode == "actors":
        actors = [ray.remote(Actor).remote() for _ in range(2)]
        callees = [each.empty for each in actors]
    else:
        callees = [ray.remote(empty)] * 2
    measure(lambda count: ray.get([callees[i % 2].remote(i) for i in range(count)]), counts)


if __name__ == "__main__":
    library, mode, *counts = sys.argv[1:]
    {"nexus-trio": nexus_trio, "mpi": mpi, "ray": ray}[library](mode, list(map(int, counts)))
