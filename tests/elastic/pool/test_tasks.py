"""What a pool does with tasks while all is well, in the simulator."""

import asyncio
import itertools
import logging
import sys
from collections import Counter

import numpy as np
import pytest
import trio

from nexus_elastic import open_pool
from nexus_trio import RemoteError
from support.pools import run_pool, succeed, who
from support.values import Box


async def nap(seconds):
    await trio.sleep(seconds)
    return who()


async def test_results_come_in_order_from_every_kind_of_handler():
    async def echo(*args, **kwargs):
        return args, kwargs

    async def front(pool):
        odd = [2**70, -0.0, "é", b"", None, Box([1]), np.float32(1), (1,)]
        assert await pool.map("square", range(20_000)) == [x * x for x in range(20_000)]
        assert await pool.map("square", iter([2**40, 3])) == [2**80, 9]
        assert await pool.map("square", []) == []
        assert repr(await pool.map("same", odd)) == repr(odd)
        assert await pool.map("echo", "ab", [1, 2], name=3) == [
            (("a", 1), {"name": 3}),
            (("b", 2), {"name": 3}),
        ]
        assert await pool.submit("lambda", x=1) == ((), {"x": 1})

    handlers = {"square": lambda x: x * x, "same": lambda x: x, "echo": echo}
    await run_pool(3, handlers | {"lambda": lambda x: echo(x=x)}, front)


async def test_a_buffer_that_is_used_again_spoils_no_task():
    def refilled(buffer):
        for value in range(500):
            buffer[0] = value
            yield buffer

    async def double(x):
        return np.multiply(x, 2, out=scratch)

    async def front(pool):
        return [int(each[0]) for each in await pool.map("double", refilled(np.zeros(1)))]

    scratch = np.zeros(1)
    assert await run_pool(2, {"double": double}, front) == list(range(0, 1000, 2))


async def test_work_goes_to_whoever_has_room_even_after_many_quick_tasks():
    async def front(pool):
        await pool.map("nap", [0] * 5000)
        began = trio.current_time()
        workers = await pool.map("nap", [100, 100, *[1] * 400])
        return trio.current_time() - began, len(set(workers))

    seconds, workers = await run_pool(3, {"nap": nap}, front, max_concurrent=2)
    assert 100 < seconds < 102 and workers == 3


async def test_several_submitters_share_the_slots_evenly_and_never_overfill_one():
    running, most = Counter(), Counter()

    async def work(_):
        running[who()] += 1
        most[who()] = max(most[who()], running[who()])
        await trio.sleep(1)
        running[who()] -= 1

    async def main():
        async with open_pool({"work": work}, max_concurrent=2) as pool:
            await pool.map("work", range(80))
            ended = trio.current_time()
            await trio.sleep_until(60)
            return ended

    ends = await succeed(4, main)
    assert 35 < min(ends) <= max(ends) < 42 and set(most.values()) == {2}


async def test_map_reads_only_a_little_ahead():
    def items(make):
        for count in range(300):
            leads.append(count - len(done))
            yield make()

    async def work(item, seconds):
        await trio.sleep(seconds)
        done.append(None)

    async def front(pool):
        await pool.map("work", items(int), seconds=1)
        assert max(leads) <= 2 * 3
        await pool.map("work", range(5000), seconds=0)
        done.clear()
        leads.clear()
        await pool.map("work", items(lambda: np.zeros(2**16)), seconds=0)
        assert max(leads) <= 3 * 3 * 2

    leads, done = [], []
    await run_pool(3, {"work": work}, front)


async def test_an_exception_is_not_retried_and_fails_only_its_own_call():
    calls = Counter()

    def check(x):
        calls[x] += 1
        if x == 1500:
            raise ValueError("bad", x)
        if x == 1503:
            raise asyncio.CancelledError
        return object() if x == 1501 else sys.exit(3) if x == 1502 else x

    async def front(pool):
        async def submit(x):
            try:
                outcomes[x] = await pool.submit("check", x)
            except RemoteError as error:
                outcomes[x] = (error.kind, error.exception_type)

        outcomes = {}
        async with trio.open_nursery() as nursery:
            for x in range(1600):
                nursery.start_soon(submit, x)
        assert set(calls.values()) == {1}
        assert {x: each for x, each in outcomes.items() if each != x} == {
            1500: ("raised", "ValueError"),
            1501: ("raised", "TypeError"),
            1502: ("raised", "SystemExit"),
            1503: ("raised", "CancelledError"),
        }
        with pytest.raises(RemoteError) as caught:
            await pool.map("check", itertools.count())
        assert caught.value.exception_args == ("bad", 1500)
        with pytest.raises(RemoteError, match="It has: check") as caught:
            await pool.submit("cheque")
        assert caught.value.kind == "unknown"
        with pytest.raises(TypeError, match="register_type"):
            await pool.submit("check", object())
        with pytest.raises(ValueError, match="shorter"):
            await pool.map("check", [1, 2], [1])

    await run_pool(2, {"check": check}, front)


async def test_cancelling_a_caller_cancels_its_tasks_and_no_others():
    async def work(seconds):
        began.append(seconds)
        try:
            await trio.sleep(seconds)
        except trio.Cancelled:
            cancelled.append(trio.current_time())
            raise
        return seconds

    async def front(pool):
        await pool.map("work", [0] * 1000)
        began.clear()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(pool.submit, "work", 50)
            await trio.sleep(0.5)
            with trio.move_on_at(5):
                await pool.map("work", itertools.repeat(1000))
        assert not (pool._submitter.backlog.size or pool._submitter._visits_of)

    began, cancelled = [], []
    await run_pool(3, {"work": work}, front, max_concurrent=2)
    assert began == [50, *[1000] * 5] and len(cancelled) == 5 and max(cancelled) < 5.01


@pytest.mark.parametrize("name", ["async", "sync"])
async def test_handlers_may_submit_more_deeply_than_there_are_slots(name):
    pools = {}

    async def fib(n):
        return n if n < 2 else sum(await pools[who()].map(name, [n - 1, n - 2]))

    async def main():
        async with open_pool(
            {"async": fib, "sync": lambda n: trio.from_thread.run(fib, n)}
        ) as pool:
            pools[who()] = pool
            if pool.rank:
                return await pool.wait_closed()
            async with trio.open_nursery() as nursery:
                nursery.start_soon(pool.submit, name, 8)
                result = await pool.submit(name, 7)
                pool.shutdown()
            return result

    assert await succeed(2, main) == [13, None]


async def test_a_task_goes_only_to_a_member_that_serves_it():
    async def main():
        handlers, slots = [({"a": who}, 0), ({"a": who}, 1), ({"b": who}, 1)][who()]
        async with open_pool(handlers, max_concurrent=slots) as pool:
            found = [{await pool.submit(name) for _ in range(5)} for name in "ab"]
            await trio.sleep_until(1)
            return found

    assert await succeed(3, main) == [[{1}, {2}]] * 3


async def test_a_long_task_is_named_in_a_warning_and_an_idle_pool_is_quiet(caplog):
    async def front(pool):
        await trio.sleep(200)
        assert not caplog.records
        await pool.submit("nap", 100)

    with caplog.at_level(logging.WARNING, "nexus_trio"):
        await run_pool(2, {"nap": nap}, front)
    assert len(caplog.records) == 2 and "'nap' on rank 1" in caplog.text


@pytest.mark.parametrize(
    ("error", "arguments"),
    [
        (TypeError, {"handlers": [abs]}),
        (ValueError, {"max_concurrent": -1}),
        (TypeError, {"max_concurrent": 1.5}),
        (ValueError, {"retries": -1}),
    ],
)
async def test_open_pool_refuses(error, arguments):
    with pytest.raises(error, match=next(iter(arguments))):
        await open_pool(**{"handlers": {}} | arguments).__aenter__()
