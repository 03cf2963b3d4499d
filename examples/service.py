"""A service that fans requests out to workers, with timeouts, and survives the death of one.

    nexus-trio run -n 4 --min 3 examples/service.py

Rank 0 counts primes by sending ranges to the other ranks. To show the recovery, rank 1 hangs on its
first request and rank 2 dies on its second.
"""

import itertools
import math
import os
import signal

import trio

from nexus_trio import Communicator, PeerFailed, call, open_world, serve

LIMIT, SPAN, TIMEOUT = 200_000, 10_000, 2.0


def count_primes(start: int, stop: int) -> int:
    numbers = range(max(start, 2), stop)
    return sum(all(n % d for d in range(2, math.isqrt(n) + 1)) for n in numbers)


async def work(comm: Communicator) -> None:
    requests = itertools.count(1)

    async def count(start: int, stop: int) -> int:
        mishap = (comm.rank, next(requests))
        if mishap == (1, 1):
            await trio.sleep_forever()
        if mishap == (2, 2):
            os.kill(os.getpid(), signal.SIGKILL)
        return await trio.to_thread.run_sync(count_primes, start, stop)

    async with serve(comm, {"count": count}):
        await comm.recv(0)  # The word to stop.


async def dispatch(comm: Communicator) -> None:
    workers = set(range(1, comm.size))
    put_idle, idle = trio.open_memory_channel[int](comm.size)
    for worker in sorted(workers):
        put_idle.send_nowait(worker)
    counts = []

    async def request(start: int) -> None:
        """Try idle workers until one answers in time."""
        while workers:
            worker = await idle.receive()
            try:
                with trio.fail_after(TIMEOUT):
                    counts.append(await call(comm, worker, "count", start, start + SPAN))
                return
            except trio.TooSlowError:
                print(f"rank {worker} took too long; trying again")
            except PeerFailed:
                print(f"rank {worker} has died; trying another")
                workers.remove(worker)
            finally:
                if worker in workers:
                    put_idle.send_nowait(worker)
        raise RuntimeError("no worker is left")

    async with trio.open_nursery() as nursery:
        for start in range(0, LIMIT, SPAN):
            nursery.start_soon(request, start)
    print(f"{sum(counts)} primes below {LIMIT}")
    for worker in workers:
        await comm.send(None, worker)


async def main() -> None:
    async with open_world(on_failure="manual") as comm:
        await (work if comm.rank else dispatch)(comm)


if __name__ == "__main__":
    trio.run(main)
