"""With any single fault on the fabric, each collective gives the right result or raises."""

import itertools
import re

import numpy as np
import pytest
import trio
import trio.testing

import nexus_collectives as nc
from nexus_transports.fabric import EmulatedFabric, FabricTransport
from nexus_trio import Config, NexusError, run_local
from support.marks import exhaustive
from support.transports import UnixTransport

SIZE = 3
RANKS = range(SIZE)


def x(rank, length=6):
    return np.arange(float(length)) * (rank + 2) + 1


EACH = [x(rank) for rank in RANKS]
LONG = 70_001  # Two chunks, of which the first needs more than one frame.

# A call, and what it gives on a rank.
COLLECTIVES = {
    "all_reduce": (lambda c: nc.all_reduce(c, x(c.rank)), lambda r: sum(EACH)),
    "all_reduce, long": (
        lambda c: nc.all_reduce(c, x(c.rank, LONG)),
        lambda r: sum(x(rank, LONG) for rank in RANKS),
    ),
    "all_reduce_many": (
        lambda c: nc.all_reduce_many(c, [x(c.rank), x(c.rank).astype("i")]),
        lambda r: [sum(EACH), sum(EACH)],
    ),
    "all_reduce_compressed": (
        lambda c: nc.all_reduce_compressed(c, x(c.rank), nc.TopK(1)),
        lambda r: sum(EACH),
    ),
    "all_gather": (lambda c: nc.all_gather(c, x(c.rank)), lambda r: EACH),
    "all_gather_values": (lambda c: nc.all_gather_values(c, c.rank), lambda r: RANKS),
    "all_reduce_value": (lambda c: nc.all_reduce_value(c, c.rank, max), lambda r: 2),
    "all_to_all_values": (lambda c: nc.all_to_all_values(c, [c.rank] * SIZE), lambda r: RANKS),
    "gather_values": (lambda c: nc.gather_values(c, c.rank), lambda r: None if r else RANKS),
    "scatter_values": (lambda c: nc.scatter_values(c, None if c.rank else RANKS), lambda r: r),
    "all_to_all": (
        lambda c: nc.all_to_all(c, [x(c.rank) + dest for dest in RANKS]),
        lambda r: [each + r for each in EACH],
    ),
    "barrier": (nc.barrier, lambda r: None),
    "broadcast": (lambda c: nc.broadcast(c, x(c.rank), 1), lambda r: x(1)),
    "broadcast, long": (lambda c: nc.broadcast(c, x(c.rank, LONG), 1), lambda r: x(1, LONG)),
    "broadcast_value": (lambda c: nc.broadcast_value(c, c.rank, 2), lambda r: 2),
    "exclusive_scan": (
        lambda c: nc.exclusive_scan(c, x(c.rank)),
        lambda r: sum(EACH[:r], np.zeros(6)),
    ),
    "gather": (lambda c: nc.gather(c, x(c.rank)), lambda r: None if r else EACH),
    "reduce": (lambda c: nc.reduce(c, x(c.rank)), lambda r: None if r else sum(EACH)),
    "reduce_scatter": (
        lambda c: nc.reduce_scatter(c, x(c.rank)),
        lambda r: np.array_split(sum(EACH), SIZE)[r],
    ),
    "scan": (lambda c: nc.scan(c, x(c.rank)), lambda r: sum(EACH[: r + 1])),
    "scatter": (lambda c: nc.scatter(c, None if c.rank else EACH), lambda r: EACH[r]),
    "split": (lambda c: rank_in_split(c), lambda r: [1, 0, 0][r]),
    "start": (lambda c: in_the_background(c), lambda r: sum(EACH)),
}
ALWAYS = ["all_reduce", "all_to_all"]


async def rank_in_split(comm):
    return (await nc.split(comm, comm.rank % 2, key=-comm.rank)).rank


async def in_the_background(comm):
    async with trio.open_nursery() as nursery:
        return await nc.start(nursery, nc.all_reduce, comm, x(comm.rank)).wait()


class OnUnixSockets(FabricTransport):
    """What is written to a Unix socket is there at once, so a mock clock cannot jump past it."""

    listen, connect = UnixTransport.listen, UnixTransport.connect


def attempt(name, fabric, on_failure):
    """Run one call in a new world. Return the errors that it raised, and the one that ended it."""
    call, expected = COLLECTIVES[name]
    clock = trio.testing.MockClock()
    entered, errors = [], []

    async def main(comm):
        entered.append(comm.rank)
        if len(entered) == SIZE:
            clock.autojump_threshold = 0  # Start-up, which is on TCP, is over.
        try:
            result = await call(comm)
        except* NexusError as group:
            errors.extend(group.exceptions)
            raise
        assert np.array_equal(result, expected(comm.rank))

    async def run():
        config = Config(transports=[OnUnixSockets.using(fabric, "emu0")], encrypt=False)
        with trio.fail_after(10):  # Long before any timeout of the core's could end a hang.
            try:
                await run_local(SIZE, main, config=config, on_failure=on_failure)
            except* NexusError as group:
                errors.extend(group.exceptions)

    trio.run(run, clock=clock)
    return errors


def losses(source, dest):
    return (lambda f, nth: f.lose(source, dest, nth=nth)), lambda f: f.messages[source, dest]


def failures(rank):
    return (lambda f, nth: f.fail(rank, nth=nth, status=12)), lambda f: f.completions[rank]


FAULTS = {
    "was lost|length error": [losses(*path) for path in itertools.permutations(RANKS, 2)],
    "failed with status 12": [failures(rank) for rank in RANKS],
}


def sweep(name, on_failure):
    for symptom, places in FAULTS.items():
        raised = 0
        for inject, count in places:
            for nth in itertools.count(1):
                inject(fabric := EmulatedFabric(), nth)
                errors = attempt(name, fabric, on_failure)
                if fabric.unfired:
                    break
                for error in errors:
                    assert re.search(rf"link with rank \d has failed: .*({symptom})", str(error))
                raised += bool(errors)
            # The sweep has gone past the last that there is, and that run was a clean one.
            assert 0 < count(fabric) < nth
            assert not errors
        assert raised >= 2 * (SIZE - 1)  # Each rank hears from the others, so this many matter.


def test_the_sweep_leaves_out_no_collective():
    functions = {name for name in nc.__all__ if name.islower()}
    assert {name.partition(",")[0] for name in COLLECTIVES} == functions


@pytest.mark.parametrize("name", [n if n in ALWAYS else exhaustive(n) for n in COLLECTIVES])
def test_any_single_fault_gives_the_right_result_or_an_error_that_says_so(name):
    sweep(name, "abort")


def test_so_it_does_where_a_failure_cancels_nothing():
    sweep("all_reduce", "manual")
