"""Handlers that are async generators, keywords, and the kinds of `RemoteError`."""

import itertools
from contextlib import suppress

import numpy as np
import pytest
import trio

from nexus_collectives import barrier
from nexus_trio import (
    Config,
    NexusError,
    PeerFailed,
    RemoteError,
    call,
    open_remote_nursery,
    open_remote_stream,
    open_world,
    register_type,
    run_local,
    serve,
)
from support.simulated import simulate
from support.values import Box


async def with_server(client, handlers, *, plan=None, config=None):
    """In the simulator rank 0 runs `client`, and rank 1 serves. Nothing may be left over."""

    async def main():
        async with open_world(config, on_failure="manual") as comm:
            async with serve(comm, handlers):
                result = await trio.sleep(100) if comm.rank else await client(comm)
            await trio.sleep(1)
            assert not comm.engine.inbox.messages()
            return result

    return (await simulate(2, main, plan=plan))[1]


class Counting:
    def __init__(self):
        self.made, self.closed_at = 0, None

    async def __call__(self, stop=None):
        try:
            for self.made in itertools.islice(itertools.count(1), stop):
                yield self.made
        finally:
            self.closed_at = trio.current_time()


async def test_a_stream_carries_large_and_small_items_and_then_its_error(config):
    async def items(*, sizes):
        for size in sizes:
            yield np.full(size, size)
        raise OSError(28, "full")

    async def main(comm):
        got, sizes = [], [1, 300_000, 0, 5000] * 6
        async with serve(comm, {"items": items}):
            with pytest.raises(RemoteError) as caught:
                async with open_remote_stream(comm, 1, "items", sizes=sizes) as stream:
                    async for item in stream:
                        got.append(int(item.sum()))
            await barrier(comm)
        assert got == [size**2 for size in sizes]
        return caught.value.exception_type, caught.value.exception_args

    assert await run_local(2, main, config=config) == [("OSError", (28, "full"))] * 2


@pytest.mark.parametrize("count", [0, 1, 8, 16, 17, 100])
async def test_a_stream_ends_when_its_generator_does(count):
    async def client(comm):
        async with open_remote_stream(comm, 1, "count", count) as stream:
            return [each async for each in stream], await anext(stream, "still over")

    results = await with_server(client, {"count": Counting().__call__})
    assert results == [(list(range(1, count + 1)), "still over"), None]


async def test_a_generator_stays_near_its_reader_and_is_closed_when_that_leaves():
    async def client(comm):
        leads = []
        async with open_remote_stream(comm, 1, "count") as stream:
            for _ in range(40):
                item = await anext(stream)
                await trio.sleep(0.1)
                leads.append(counting.made - item)
        assert counting.closed_at is not None
        with pytest.raises(trio.ClosedResourceError):
            await anext(stream)
        return min(leads), max(leads)

    counting = Counting()
    assert await with_server(client, {"count": counting}) == [(8, 15), None]


async def test_a_cancelled_read_loses_no_item():
    async def slowly():
        for item in range(30):
            await trio.sleep(0.01)
            yield item

    async def client(comm):
        got = []
        async with open_remote_stream(comm, 1, "slowly") as stream:
            while len(got) < 30:
                with trio.move_on_after(0.003):
                    got.append(await anext(stream))
        return got

    assert await with_server(client, {"slowly": slowly}) == [list(range(30)), None]


@pytest.mark.parametrize("victim", [0, 1])
async def test_a_death_at_either_end_ends_the_stream(victim):
    async def client(comm):
        got = []
        with pytest.raises(PeerFailed) as caught:
            async with open_remote_stream(comm, 1, "count") as stream:
                await trio.sleep(2)
                async for item in stream:
                    got.append(item)
        return got, caught.value.ranks

    handlers = {"count": (counting := Counting())}
    results = await with_server(client, handlers, plan=lambda sim: sim.crash(victim, at=1))
    if victim:
        assert results[0] == (list(range(1, 17)), (1,))
    else:
        assert results[1] is None and counting.closed_at < 1.1


async def test_an_endless_stream_holds_up_the_end_of_serve_only_for_the_timeout():
    async def client(comm):
        with pytest.raises(RemoteError) as caught:
            async with open_remote_stream(comm, 1, "count") as stream:
                async for _ in stream:
                    await trio.sleep(0.1)
        return caught.value.kind, round(trio.current_time(), -1)

    results = await with_server(client, {"count": Counting()}, config=Config(timeout=20))
    assert results == [("closing", 120), None]


async def test_a_stream_and_a_call_each_name_the_other_if_mixed_up():
    async def client(comm):
        with pytest.raises(RemoteError, match="use open_remote_stream"):
            await call(comm, 1, "count")
        with pytest.raises(RemoteError, match="use call"):
            async with open_remote_stream(comm, 1, "plain") as stream:
                await anext(stream)

    assert await with_server(client, {"count": Counting(), "plain": list}) == [None, None]


async def test_keywords_go_to_the_handler_whatever_their_names():
    async def client(comm):
        async with open_remote_nursery(comm) as nursery:
            task = nursery.start_soon(1, "dict", name=1, target=2, abandon_on_cancel=True)
        return task.result, await call(comm, 1, "dict", comm=Box(3), name="x", self=None)

    assert (await with_server(client, {"dict": dict}))[0] == (
        {"name": 1, "target": 2},
        {"comm": Box(3), "name": "x", "self": None},
    )


async def test_a_remote_error_tells_an_exception_from_no_handler_and_from_a_closing_server():
    class Unprintable:
        def __repr__(self):
            raise ValueError

    def fail():
        raise KeyError("key", Box(1), range, bytes(10**6), Unprintable())

    async def client(comm):
        errors = []
        for name, at in [("fail", 0), ("missing", 0), ("fail", 100.5)]:
            await trio.sleep_until(at)
            with pytest.raises(RemoteError) as caught:
                await call(comm, 1, name)
            errors.append(caught.value)
        return errors

    errors = (await with_server(client, {"fail": fail}))[0]
    assert [(each.kind, each.rank, each.exception_type) for each in errors] == [
        ("raised", 1, "KeyError"),
        ("unknown", 1, None),
        ("closing", 1, None),
    ]
    *carried, large, unprintable = errors[0].exception_args
    assert carried == ["key", Box(1), "<class 'range'>"]
    assert large.startswith("b'") and "Unprintable" in unprintable


async def test_items_that_cannot_be_built_do_not_stop_a_stream():
    class Broken:
        pass

    async def items():
        for each in range(60):
            yield Broken() if each % 2 else each

    async def client(comm):
        found = []
        async with open_remote_stream(comm, 1, "items") as stream:
            for _ in range(60):
                with suppress(NexusError):
                    found.append(await anext(stream))
        return found

    register_type(Broken, lambda _: 0, lambda zero: 1 / zero)
    assert (await with_server(client, {"items": items}))[0] == list(range(0, 60, 2))
