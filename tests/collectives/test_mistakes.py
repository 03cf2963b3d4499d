"""One call fails, not the world; and the error says why."""

import os
import time
from itertools import product

import numpy as np
import pytest
import trio
import trio.testing

import nexus_collectives as nc
from nexus_collectives import all_reduce, barrier, broadcast
from nexus_trio import (
    CollectiveAborted,
    CollectiveMismatch,
    CollectiveTimeout,
    Config,
    PeerFailed,
    open_world,
    run_local,
)
from support.transports import SHM_AND_TCP, config_for


def reducing(*shape, dtype="f", **options):
    return lambda comm: all_reduce(comm, np.ones(shape, dtype), **options)


def broadcasting(root):
    return lambda comm: broadcast(comm, np.ones(4, "f"), root)


def on(collective, *args, **options):
    return lambda comm: collective(comm, *args, **options)


MISMATCHES = {
    "length": (reducing(409_600), reducing(409_598), "(409600,)", "(409598,)"),
    "scale": (reducing(1), reducing(3_000_000), "(1,)", "(3000000,)"),
    "shape": (reducing(2, 3), reducing(3, 2), "(2, 3)", "(3, 2)"),
    "empty": (reducing(0), reducing(0, 1), "(0,)", "(0, 1)"),
    "dtype": (reducing(4), reducing(4, dtype="i"), "float32", "int32"),
    "operator": (reducing(4), reducing(4, op="max"), "op=sum", "op=max"),
    "algorithm": (reducing(4), reducing(4, algorithm="ring"), "=auto", "=ring"),
    "operation": (reducing(4), broadcasting(0), "all_reduce(", "broadcast("),
    "barrier": (broadcasting(0), barrier, "broadcast(", "barrier()"),
    "root": (broadcasting(0), broadcasting(1), "root=0", "root=1"),
    "reduce": (on(nc.reduce, 1), on(nc.reduce, 1, root=1), "root=0", "root=1"),
    "gather": (on(nc.gather, 1), on(nc.gather, 1.0), "int64", "float64"),
    "scan": (on(nc.scan, 1), on(nc.exclusive_scan, 1), " scan(", "exclusive_scan("),
    "values": (on(nc.broadcast_value, 1), on(nc.split, 1), "broadcast_value(", "split("),
    "many": (
        on(nc.all_reduce_many, [np.ones(n) for n in (1, 1, 1, 2, 3)]),
        on(nc.all_reduce_many, [np.ones(n) for n in (1, 1, 1, 3, 2)]),
        "all_reduce_many(",
        "and 2 more",
    ),
}


@pytest.mark.parametrize("size", [2, 3, 5])
async def test_a_mismatch_shows_both_calls_on_every_rank(size):
    async def main(comm):
        for (usual, odd, one, other), culprit in product(MISMATCHES.values(), range(size)):
            with pytest.raises(CollectiveMismatch) as caught:
                await (odd if comm.rank == culprit else usual)(comm)
            assert one in str(caught.value)
            assert other in str(caught.value)
            assert await all_reduce(comm, 1) == size

    await run_local(size, main)


async def test_a_timeout_names_the_rank_that_never_came_and_what_it_does():
    async def main(comm):
        if comm.rank == 1:
            await comm.recv(0, tag=7)
            with pytest.raises(CollectiveTimeout, match="This rank came after they had given up"):
                await barrier(comm)
            return
        with pytest.raises(CollectiveTimeout) as caught:
            await barrier(comm)
        assert caught.value.missing == (1,)
        assert caught.match(
            r"barrier\(\).*\n.*rank 1 \(host .*, pid \d+\).*recv from rank 0.*tag 7"
        )
        if comm.rank == 0:
            await comm.send(None, 1, tag=7)

    await run_local(4, main, config=Config(timeout=1.5))


def test_a_timeout_names_a_rank_that_computes(processes):
    async def main():
        import pytest

        async with open_world():
            pass  # Processes may take longer to start than the timeout below.
        async with open_world(Config(timeout=2)) as comm:
            await barrier(comm)
            if comm.rank == 2:
                while not (os.path.exists("0") and os.path.exists("1")):
                    time.sleep(0.01)
                return
            with pytest.raises(CollectiveTimeout, match=r"rank 2 .* does not answer") as caught:
                await barrier(comm)
            assert caught.value.missing == (2,)
            os.mkdir(str(comm.rank))

    processes.check(3, main)


@pytest.mark.parametrize("leaves_first", [True, False])
async def test_a_rank_that_has_left_is_named_at_once(leaves_first):
    """Also while the rank that the caller waits for is another, which has not come yet."""
    told = trio.Event()

    async def main(comm):
        if comm.rank == (0 if leaves_first else 2):
            await trio.testing.wait_all_tasks_blocked()
        if comm.rank == 0:
            with pytest.raises(PeerFailed, match=r"rank 2 .* has left") as caught:
                await all_reduce(comm, np.ones(4))
            assert (caught.value.ranks, caught.value.kind) == ((2,), "left")
            told.set()
        elif comm.rank != 2:
            await told.wait()

    await run_local(4, main)


class CancelAtStep(trio.abc.Instrument):
    def __init__(self, scope, steps):
        self.task, self.scope, self.steps = trio.lowlevel.current_task(), scope, steps

    def after_task_step(self, task):
        if task is self.task:
            self.steps -= 1
            if not self.steps:
                self.scope.cancel()


async def started(comm):
    async with trio.open_nursery() as nursery:
        handle = nc.start(nursery, all_reduce, comm, 1)
        try:
            return await handle.wait()
        except CollectiveAborted:
            return None


BIG = np.ones((3, 100_000))
CANCELLED = {
    "barrier": barrier,
    "small all_reduce": reducing(4),
    "large all_reduce": reducing(1_000_000),
    "ring": reducing(900_000, algorithm="ring"),
    "broadcast": broadcasting(2),
    "many": lambda comm: nc.all_reduce_many(comm, [BIG.copy(), np.ones(1), np.ones(2, int)]),
    "compressed": lambda comm: nc.all_reduce_compressed(comm, np.ones(9), nc.TopK(0.5)),
    "split": on(nc.split, 0),
    "start": started,
    **{
        name: on(getattr(nc, name), BIG)
        for name in [
            "reduce",
            "reduce_scatter",
            "scan",
            "exclusive_scan",
            "all_gather",
            "gather",
            "scatter",
            "all_to_all",
            "broadcast_value",
            "all_gather_values",
        ]
    },
}


@pytest.mark.parametrize(
    ("transport", "name"),
    [
        *product(["shm"], CANCELLED),
        # A transport sees only chunks, whichever collective they are of.
        *product(["tcp", "quic", "stream"], ["small all_reduce", "all_to_all"]),
        ("tcp", "large all_reduce"),
    ],
)
async def test_the_next_call_works_after_a_cancellation_at_any_await(config, name):
    async def main(comm):
        steps, cancelled = 0, True
        while cancelled:
            steps += 1
            with trio.CancelScope() as scope:
                canceller = CancelAtStep(scope, steps if comm.rank == 1 else -1)
                trio.lowlevel.add_instrument(canceller)
                try:
                    await CANCELLED[name](comm)
                except CollectiveAborted as error:
                    assert "cancelled" in str(error)
                finally:
                    trio.lowlevel.remove_instrument(canceller)
            cancelled = await all_reduce(comm, scope.cancel_called, "or")
        return steps

    assert min(await run_local(3, main, config=config)) > 1


async def test_a_second_call_on_a_busy_tag_is_refused_and_takes_a_number():
    async def main(comm):
        if comm.rank == 0:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(barrier, comm)
                await trio.testing.wait_all_tasks_blocked()
                with pytest.raises(trio.BusyResourceError, match="tag 0"):
                    await barrier(comm)
                await comm.send(None, 1)
        else:
            await comm.recv(0)
            await barrier(comm)
            with pytest.raises(CollectiveAborted, match="Busy"):
                await barrier(comm)
        return await all_reduce(comm, 1)

    assert await run_local(2, main) == [2, 2]


@pytest.mark.parametrize("transport", SHM_AND_TCP)
def test_calls_on_different_tags_and_groups_run_at_once(processes, transport):
    async def main(transport):
        async def reduce(group, tag):
            for length in (3, 400_000, 5):
                x = np.full(length, tag + 1)
                await all_reduce(group, x, tag=tag)
                assert (x == group.size * (tag + 1)).all()

        async def chatter(comm):
            for length in (1, 3_000_000, 1):
                right, left = (comm.rank + 1) % 3, (comm.rank - 1) % 3
                assert (await comm.sendrecv(np.full(length, comm.rank), right, left) == left).all()

        async with open_world(config_for(transport)) as comm:
            for _ in range(3):
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(chatter, comm)
                    for tag in range(3):
                        nursery.start_soon(reduce, comm, tag)
                        nursery.start_soon(reduce, comm.subgroup([2, 0, 1]), tag)

    processes.check(3, main, transport)
