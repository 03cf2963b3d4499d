"""A TCP proxy, as a service mesh or a published port puts before a rank.

    python proxy.py FRONT_PORT HOST BACK_PORT IDLE_SECONDS

It closes each connection cleanly once that has been idle for so long, and says so.
"""

import sys
from contextlib import suppress

import trio


async def main(front, host, back, idle):
    async def carry(source, sink, scope):
        with suppress(trio.BrokenResourceError):
            async for data in source:
                scope.relative_deadline = float(idle)
                await sink.send_all(data)
            await sink.send_eof()

    async def splice(caller):
        with suppress(OSError), trio.move_on_after(float(idle)) as scope:
            rank = await trio.open_tcp_stream(host, int(back))
            async with rank, trio.open_nursery() as nursery:
                nursery.start_soon(carry, caller, rank, scope)
                nursery.start_soon(carry, rank, caller, scope)
        if scope.cancelled_caught:
            print("idle", flush=True)

    listeners = await trio.open_tcp_listeners(int(front), host=host)
    print("up", flush=True)
    await trio.serve_listeners(splice, listeners)


if __name__ == "__main__":
    trio.run(main, *sys.argv[1:])
