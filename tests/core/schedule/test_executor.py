"""The C executor beside the interpreter, and what it does with a program that makes no sense."""

import itertools
import random
import socket
from array import array

import ml_dtypes
import numpy as np
import pytest
import trio

import nexus_collectives as nc
from nexus_collectives import all_reduce
from nexus_collectives._operators import resolve_reduction
from nexus_trio import open_world, run_local, shared_zeros
from nexus_trio._engine.collectives import call
from nexus_trio._engine.frames import HEAD, Kind
from nexus_trio._schedule import program
from nexus_trio._schedule.steps import Recv, Reduce, Region, Schedule, Send
from nexus_trio.lowlevel import MAX_PAYLOAD, Framer
from support.transports import config_for

ALGORITHMS = ["recursive_doubling", "halving_doubling", "ring", "direct", "ordered"]


@pytest.fixture
def native(c_module):
    return c_module("nexus_trio._native")


@pytest.fixture
def interrupt(native, monkeypatch):
    """Has the executor stop at each step for whose index the given function is true."""
    add, taken = program._add, []

    def install(is_interpreted):
        def program_for(schedule):
            indices = itertools.count()

            def add_or_leave_out(words, kind, region, others, *arguments):
                if is_interpreted(next(indices)):
                    kind, others = program._INTERPRET, []
                add(words, kind, region, others, *arguments)

            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(program, "_add", add_or_leave_out)
                return program.program_for(Schedule(schedule.steps, schedule.reduction))

        def execute(*arguments):
            outcome = real(*arguments)
            taken.append(outcome[0] - arguments[2])
            return outcome

        taken.clear()
        monkeypatch.setattr(call, "program_for", program_for)
        monkeypatch.setattr(native, "execute", execute)
        return taken

    real = native.execute
    return install


async def every_collective(comm, dtype, length, allocate):
    """On values whose sums round, so that another order of additions would show."""
    values = np.random.default_rng(comm.rank).normal(0, 100, length).astype(dtype)
    values[:3] = [-np.nan, np.inf * (-1) ** comm.rank, 0.0 * (-1) ** comm.rank]

    def fresh():
        (x := allocate(comm, length, dtype))[...] = values
        return x

    results = [await all_reduce(comm, fresh(), "mean", algorithm=each) for each in ALGORITHMS]
    results.append(await all_reduce(comm, fresh(), "min", out=fresh()))
    results.append(await nc.broadcast(comm, fresh(), 1))
    for collective in (nc.reduce_scatter, nc.scan, nc.exclusive_scan):
        results.append(await collective(comm, fresh(), "mean"))
    results += [each for each in [await nc.reduce(comm, fresh(), "mean", 1)] if each is not None]
    results += await nc.all_gather(comm, fresh())
    results += await nc.gather(comm, fresh(), 1) or []
    results.append(await nc.scatter(comm, np.array_split(fresh(), comm.size)))
    results += await nc.all_to_all(comm, np.array_split(fresh(), comm.size))
    return hash(b"".join(each.tobytes() for each in results))


def plain(comm, length, dtype):
    return np.empty(length, dtype)


@pytest.mark.parametrize(
    ("transport", "size", "dtype", "length", "allocate"),
    [
        ("shm", 2, "f4", MAX_PAYLOAD // 2 + 5, plain),
        ("shm", 3, ml_dtypes.bfloat16, 40_001, plain),
        ("shm", 4, "f8", 20_001, shared_zeros),
        ("tcp", 2, "f2", MAX_PAYLOAD // 4 + 5, plain),
        ("tcp", 5, "f4", 1001, plain),
    ],
)
async def test_both_runners_give_the_same_bits_wherever_one_hands_over_to_the_other(
    interrupt, transport, size, dtype, length, allocate
):
    async def run(is_interpreted):
        taken, config = interrupt(is_interpreted), config_for(transport)
        bits = await run_local(size, every_collective, dtype, length, allocate, config=config)
        return bits, sum(taken)

    expected, steps_in_c = await run(lambda index: True)
    assert steps_in_c == 0
    # No step; every other; and then each step between two of the executor's.
    for period, phase in [(10**9, -1), (2, 0), (2, 1), (3, 0), (3, 1), (3, 2)]:
        bits, steps_in_c = await run(lambda index: index % period == phase)  # noqa: B023
        assert bits == expected and steps_in_c > 5 * size


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_the_bits_do_not_change_when_messages_come_between_the_chunks(processes, native, transport):
    """In processes of their own, where the executor polls, grants windows and runs out of time."""

    async def main(transport):
        async def chatter():
            for count in range(300):
                assert await comm.sendrecv(count, right, left) == count

        async with open_world(config_for(transport)) as comm, trio.open_nursery() as nursery:
            right, left = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
            nursery.start_soon(chatter)
            for length in (3, 50_000, 5_000_000):
                inputs = np.random.default_rng(0).normal(size=(comm.size, length)).astype("f4")
                for _ in range(4):
                    x = await all_reduce(comm, inputs[comm.rank].copy(), algorithm="ordered")
                    assert x.tobytes() == (inputs[0] + inputs[1] + inputs[2]).tobytes()

    processes.check(3, main, transport)


def test_a_damaged_program_is_refused_or_keeps_within_its_buffers(native):
    """The sanitizers would see it leave them, and so would the margins."""
    kernel = native.find_kernel("sum", "float16")
    sound = [3, kernel, 2, 64, 2, 0, 2, 1, 0, 1, 64]  # Reduce, widen, narrow, copy and send.
    sound += [4, kernel, 1, 128, 0, 0, 1, 2, 0, 5, kernel, 1, 64, 2, 64, 1, 0, 0]
    sound += [2, 0, 1, 128, 1, 0, 1, 2, 0, 1, 0, 1, 8, 1, 0, 1, -2, 0]
    dice, refused, stopped = random.Random(0), 0, []
    ports, head, windows = (native.Port(), native.Port()), bytes(25), array("q", [0] * 4)
    for attempt in range(3000):
        words = sound[: dice.randrange(len(sound))] if attempt % 10 == 9 else list(sound)
        for _ in range(dice.randrange(3) if words else 0):
            nasty = [-1, -3, 0, 1, 2, 3, 5, 63, 65, 129, 2**20, 2**62, -(2**63), 2**63 - 1]
            words[dice.randrange(len(words))] = dice.choice(nasty)
        memory = np.full((3, 3, 128), 0xAB, np.uint8)
        try:
            loaded = native.Program(array("q", words))
            stopped.append(native.execute(loaded, (*memory[:, 1],), 0, ports, head, windows, 0)[0])
        except (ValueError, IndexError):
            refused += 1
        assert (memory[:, ::2] == 0xAB).all()
    assert refused > 1000 and stopped.count(4) > 900  # A port without a link stops it at the send.


def test_damaged_frames_stop_the_executor_before_it_writes(native, c_module):
    frames, dice = c_module("nexus_transports.tcp._frames"), random.Random(0)
    region = Region(0, 0, 8, np.dtype("f4"))
    reduction = resolve_reduction("sum", region.dtype, 2)
    loaded = program.program_for(Schedule([Reduce(region, (region, 1))], reduction))
    sound = HEAD.pack(Kind.CHUNK, 0, 0, 7) + b"signature", np.ones(8, "f4").tobytes()
    taken = 0
    for _ in range(2000):
        head, payload = map(bytearray, sound)
        for _ in range(dice.randrange(3)):
            part = dice.choice([head, head, payload])
            at = dice.randrange(len(part) + 1)
            nasty = dice.choice([b"", b"", bytes([Kind.WINDOW]), b"\xff", bytes(4)])
            part[at : at + dice.choice([0, 1, 4, 9, 100])] = nasty
        near, far = socket.socketpair()
        with near, far:
            near.setblocking(False)
            far.sendall(Framer.prefix(bytes(head), payload) + payload)
            (port := native.Port()).attach(frames.Socket(near.fileno()).capsule())
            x, windows = np.zeros(24, "f4"), array("q", [0] * 4)
            arguments = (x[8:16], x[:0]), 0, (native.Port(), port), sound[0], windows, 0
            step = native.execute(loaded, *arguments)[0]
        assert step == (head == sound[0] and len(payload) == 32)
        assert not x[:8].any() and not x[16:].any() and (step or not x.any())
        taken += step
    assert 500 < taken < 1500


@pytest.mark.parametrize("is_revoked", [False, True])
async def test_the_executor_takes_a_loan_only_if_it_has_not_been_revoked(native, is_revoked):
    region, head = Region(0, 0, 10_000, np.dtype("f8")), HEAD.pack(Kind.CHUNK, 0, 0, 0)
    comms, over = {}, trio.Event()

    def execute(comm, step, x):
        loaded, windows = program.program_for(Schedule([step])), array("q", [0] * 4)
        return native.execute(loaded, (x, x[:0]), 0, comm.ports, head, windows, 0)[0]

    async def main(comm):
        comms[comm.rank] = comm
        if len(comms) == 1:
            return await over.wait()
        x = shared_zeros(comms[0], 10_000)
        assert execute(comms[0], Send(region, (1,), may_lend=True), x) == 1
        x[...] = 7  # It has not been copied.
        if is_revoked:
            comms[0].others[0].driver.revoke(head)
        assert execute(comms[1], Recv(region, 0), y := np.zeros(10_000)) == (not is_revoked)
        assert (y == 7).all()
        return over.set()

    await run_local(2, main, config=config_for("shm"))
