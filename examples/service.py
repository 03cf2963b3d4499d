"""An HTTP service on hypercorn, whose work is done by a pool that may grow and shrink.

    pip install hypercorn starlette
    nexus-trio run -n 4 --min 1 --rendezvous 127.0.0.1:29400 examples/service.py
    curl localhost:8000/primes/1000000

No request fails while you kill a worker, drain one with SIGTERM or `nexus-trio drain 2`, or add
some with `nexus-trio run --join 127.0.0.1:29400 -n 2 examples/service.py`. `nexus-trio status`
shows the queue, and `nexus-trio stop` ends the service. If the member that serves HTTP goes, the
next one takes over its port.
"""

import argparse
import math
import os
from functools import partial

import hypercorn.trio
import trio
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Route

from nexus_elastic import Pool, open_pool

SPAN, LIMIT = 5000, 10**7


def count_primes(start: int, stop: int) -> tuple[int, int]:
    """It has no side effect, so it does no harm if it runs twice."""
    numbers = range(max(start, 2), stop)
    return sum(all(n % d for d in range(2, math.isqrt(n) + 1)) for n in numbers), os.getpid()


def make_app(pool: Pool) -> Starlette:
    async def primes(request: Request) -> JSONResponse:
        if (below := request.path_params["below"]) > LIMIT:
            return JSONResponse({"error": f"the limit is {LIMIT}"}, 400)
        starts = range(0, below, SPAN)
        try:
            parts = await pool.map("count", starts, [min(each + SPAN, below) for each in starts])
        except trio.ClosedResourceError:
            return JSONResponse({"error": "the service is shutting down"}, 503)
        workers = sorted({pid for _, pid in parts})
        return JSONResponse({"primes": sum(count for count, _ in parts), "workers": workers})

    return Starlette(routes=[Route("/primes/{below:int}", primes)])


async def serve_http(pool: Pool, address: str) -> None:
    config = hypercorn.Config.from_mapping(bind=[address], errorlog=None)
    serve = partial(hypercorn.trio.serve, make_app(pool), config, shutdown_trigger=pool.wait_closed)
    async with trio.open_nursery() as nursery:
        (url,) = await nursery.start(serve)
        print(f"serving {url}/primes/1000000", flush=True)


async def main(address: str) -> None:
    async with open_pool({"count": count_primes}) as pool:
        if await pool.wait_to_lead():
            await serve_http(pool, address)
        await pool.wait_closed()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--bind", default="127.0.0.1:8000", metavar="HOST:PORT")
    trio.run(main, parser.parse_args().bind)
