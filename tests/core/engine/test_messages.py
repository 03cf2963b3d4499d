import itertools
import logging
import math
import time

import ml_dtypes
import numpy as np
import pytest
import trio
from hypothesis import given
from hypothesis import strategies as st
from trio.testing import wait_all_tasks_blocked

from nexus_collectives import all_reduce, barrier
from nexus_trio import Config, NexusError, PeerFailed, open_world, run_local
from nexus_trio._engine.messages.receive import Receive
from support import MiB, until
from support.lazy import torch
from support.processes import peak_memory
from support.transports import SHM_AND_TCP, config_for


async def pair(first, second, config=None):
    return await run_local(2, lambda comm: (first, second)[comm.rank](comm), config=config)


async def round_trip(value, config=None):
    return (await pair(lambda comm: comm.send(value, 1), lambda comm: comm.recv(0), config))[1]


# Values

scalars = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.integers(-(2**100), 2**100),
    st.floats(),
    st.complex_numbers(),
    st.text(),
    st.binary(),
)
plain_data = st.recursive(
    scalars,
    lambda inner: (
        st.lists(inner)
        | st.lists(inner).map(tuple)
        | st.dictionaries(st.integers() | st.text() | st.none() | st.tuples(st.integers()), inner)
    ),
    max_leaves=20,
)


@given(plain_data)
def test_plain_data_arrives_as_it_was(value):
    async def main(comm):
        return await comm.sendrecv(value, 0, 0)

    assert repr(trio.run(run_local, 1, main)) == repr([value])


ARRAYS = {
    "0-d": np.array(2.5),
    "empty": np.zeros((1, 0, 2), np.int16),
    "bool": np.array([True, False]),
    "swapped": np.arange(5, dtype=">i4"),
    "bfloat16": np.arange(5).astype(ml_dtypes.bfloat16),
    "long double": np.arange(5, dtype=np.clongdouble),
    "fortran": np.asfortranarray(np.arange(600_000.0).reshape(300, 2000)),
    "strided": np.arange(2_000_000).reshape(100, 200, 100)[::-1, 1::2, 3:],
    "past max_unread": np.arange(2 * MiB + 3),
}


@pytest.mark.parametrize("x", ARRAYS.values(), ids=ARRAYS)
async def test_arrays_arrive_as_they_were(config, x):
    got = await round_trip(x, config)
    assert (got.dtype, got.shape, got.flags.writeable) == (x.dtype, x.shape, True)
    assert np.array_equal(got, x)


@pytest.mark.parametrize("size", [0, 1, 32 * 1024, MiB // 2, MiB // 2 + 1, 17 * MiB])
async def test_bytes_arrive_as_bytes(config, size):
    data = np.random.default_rng(0).bytes(size)
    got = await round_trip(data, config)
    assert type(got) is bytes
    assert got == data


async def test_arrays_inside_plain_data():
    arrays = [np.arange(n, dtype=t) for n in (3, 0, 50_001, 7) for t in ("i1", "f8")] * 20
    got = await round_trip({"layers": arrays, "loss": np.float32(0.5), "note": "x" * 2 * MiB})
    assert (type(got["loss"]), got["loss"], len(got["note"])) == (np.float32, 0.5, 2 * MiB)
    for sent, received in zip(arrays, got["layers"], strict=True):
        assert received.dtype == sent.dtype
        assert received.flags.aligned
        assert np.array_equal(received, sent)


async def test_tensors_arrive_as_tensors():
    sent = [torch.ones(2, requires_grad=True), torch.arange(6).to(torch.bfloat16).reshape(2, 3).T]
    for one, other in zip(sent, await round_trip(sent), strict=True):
        assert (other.dtype, other.requires_grad) == (one.dtype, False)
        assert torch.equal(one, other)


async def test_a_tensor_can_be_received_into():
    values, buffer = np.arange(6.0).reshape(2, 3), torch.zeros(3, 2, dtype=torch.float64).T
    await pair(lambda comm: comm.send([values], 1), lambda comm: comm.recv_into([buffer], 0))
    assert np.array_equal(buffer, values)


async def test_bad_arguments_are_refused_and_send_nothing():
    endless = []
    endless.append(endless)

    async def main(comm):
        for value in (object(), [print], {"a": slice(3)}):
            with pytest.raises(TypeError, match="plain data"):
                await comm.send(value, 0)
        for error, call in [
            (ValueError, lambda: comm.send(endless, 0)),
            (ValueError, lambda: comm.send(1, 1)),
            (ValueError, lambda: comm.recv(-1)),
            (ValueError, lambda: comm.send(1, 0, tag=2**63)),
            (ValueError, lambda: comm.recv_into(b"read-only", 0)),
            (TypeError, lambda: comm.send(1, None)),
            (TypeError, lambda: comm.recv(0, tag="a")),
            (TypeError, lambda: comm.recv_into(None, 0)),
            (TypeError, lambda: comm.recv_into([1, 2], 0)),
        ]:
            with pytest.raises(error):
                await call()
        return await comm.sendrecv("first", np.int64(0), 0)

    assert await run_local(1, main) == ["first"]


# Matching


@pytest.mark.parametrize("transport", SHM_AND_TCP)
async def test_order_holds_within_a_tag_and_tags_do_not_mix(config):
    sizes = [1, 300_000, 0, 2_500_000, 5]

    async def sender(comm):
        async def stream(tag):
            for size in sizes:
                await comm.send(np.full(size, tag), 1, tag=tag)

        async with trio.open_nursery() as nursery:
            for tag in (-1, 0, 1):
                nursery.start_soon(stream, tag)
        await barrier(comm)

    async def receiver(comm):
        for tag in (1, -1, 0):
            for size in sizes:
                assert np.array_equal(await comm.recv(0, tag=tag), np.full(size, tag))
        await barrier(comm)

    await pair(sender, receiver, config)


async def test_recv_any_names_the_sender_and_keeps_each_order():
    async def main(comm):
        if comm.rank:
            for index in range(5):
                await comm.send(np.full(1 + 20_000 * (index % 2), index), 0)
            return None
        return [(source, x[0]) for source, x in [await comm.recv_any() for _ in range(15)]]

    got, *_ = await run_local(4, main, config=Config(max_unread=1000))
    assert sorted(got, key=lambda each: each[0]) == list(itertools.product((1, 2, 3), range(5)))


def test_recv_any_is_not_held_up_by_a_sender_that_computes(processes):
    async def main():
        import pathlib

        from trio.testing import wait_all_tasks_blocked

        flag, x = pathlib.Path("received"), np.ones(3 * MiB)
        async with open_world() as comm, trio.open_nursery() as nursery:
            if comm.rank == 0:
                await comm.recv(2, tag=1)
                assert (await comm.recv_any())[0] == 2
                flag.touch()
                assert (await comm.recv_any())[0] == 1
            elif comm.rank == 1:
                nursery.start_soon(comm.send, x, 0)
                await wait_all_tasks_blocked()
                await comm.send(None, 2)
                while not flag.exists():
                    time.sleep(0.01)
            else:
                await comm.recv(1)
                await comm.send(None, 0, tag=1)
                await comm.send(x, 0)

    processes.check(3, main)


async def test_concurrent_receives_each_get_one_message():
    got = []

    async def sender(comm):
        for index in range(30):
            await comm.send(np.full(100_000, index), 1)

    async def receiver(comm):
        async def take(into):
            x = await comm.sendrecv(None, None, 0, out=np.empty(100_000, int) if into else None)
            assert x.min() == x.max()
            got.append(x[0])

        async with trio.open_nursery() as nursery:
            for index in range(30):
                nursery.start_soon(take, index % 2)

    await pair(sender, receiver)
    assert sorted(got) == list(range(30))


@pytest.mark.parametrize("length", [4, 400_000, 3_000_000])
@pytest.mark.parametrize("posted_first", [True, False])
@pytest.mark.parametrize("transport", SHM_AND_TCP)
async def test_recv_into_fills_any_layout(config, length, posted_first):
    values = [np.arange(length), np.arange(3, dtype="i1"), np.arange(6.0).reshape(2, 3)]
    spaced = np.zeros(2 * length, int)
    buffers = [spaced[::-2], np.zeros(3, "i1"), np.zeros((3, 2)).T]
    swapped = np.zeros(length, ">i8")

    async def sender(comm):
        if posted_first:
            await wait_all_tasks_blocked()
        await comm.send(values, 1)
        await comm.send(values[0], 1)

    async def receiver(comm):
        if not posted_first:
            await wait_all_tasks_blocked()
        await comm.recv_into(buffers, 0)
        await comm.recv_into(swapped, 0)

    await pair(sender, receiver, config)
    assert all(map(np.array_equal, [*buffers, swapped], [*values, values[0]]))
    assert not spaced[::2].any()


@pytest.mark.parametrize(
    "value", [np.ones((3, 2)), np.ones((2, 3), int), [np.ones((2, 3))], {0: np.ones((2, 3))}, 7]
)
async def test_a_message_that_does_not_fit_the_buffer_raises_and_stays(value):
    async def receiver(comm):
        buffer = np.zeros((2, 3))
        with pytest.raises(ValueError, match=r"from rank 0 .* buffer is float64\(2, 3\)"):
            await comm.recv_into(buffer, 0)
        assert not buffer.any()
        assert repr(await comm.recv(0)) == repr(value)

    await pair(lambda comm: comm.send(value, 1), receiver)


@pytest.mark.parametrize("transport", SHM_AND_TCP)
async def test_sendrecv_in_a_ring_cannot_deadlock_and_may_reuse_its_array(config):
    async def main(comm):
        x = np.arange(3 * MiB) + comm.rank
        left = (comm.rank - 1) % 3
        assert await comm.sendrecv(x, (comm.rank + 1) % 3, left, out=x) is x
        assert np.array_equal(x, np.arange(3 * MiB) + left)

    await run_local(3, main, config=config)


async def test_sendrecv_with_no_neighbour():
    async def main(comm):
        assert await comm.sendrecv(1, None, None) is None
        return await comm.sendrecv(comm.rank, *[(1, None), (None, 0)][comm.rank])

    assert await run_local(2, main) == [None, 0]


# Flow control


@pytest.mark.parametrize("dest", [0, 1], ids=["to itself", "to a peer"])
async def test_sends_complete_while_they_fit_max_unread_and_then_wait(transport, dest):
    sent = []

    async def main(comm):
        async def send_many():
            for index in range(7):
                await comm.send(np.zeros(MiB, np.uint8), dest)
                sent.append(index)

        async with trio.open_nursery() as nursery:
            if comm.rank == 0:
                nursery.start_soon(send_many)
            if comm.rank == dest:
                for unread_limit in (4, 5, 6, 7):
                    await until(lambda limit=unread_limit: len(sent) >= limit)
                    await wait_all_tasks_blocked(0.02)
                    assert len(sent) == unread_limit
                    await comm.recv(0)
                for _ in range(3):
                    await comm.recv(0)

    await run_local(2, main, config=config_for(transport, max_unread=4 * MiB))


async def test_posted_receives_and_collectives_get_past_a_waiting_send(transport):
    async def sender(comm):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(comm.send, b"", 1)
            await wait_all_tasks_blocked()
            await comm.send(bytes(MiB), 1, tag=1)
            await all_reduce(comm, np.ones(3 * MiB))

    async def receiver(comm):
        assert len(await comm.recv(0, tag=1)) == MiB
        await all_reduce(comm, np.ones(3 * MiB))
        assert await comm.recv(0) == b""

    await pair(sender, receiver, config_for(transport, max_unread=0))


def test_a_send_that_fits_completes_while_the_receiver_computes(processes, transport):
    async def main(transport):
        import pathlib

        flag = pathlib.Path("sent")
        async with open_world(config_for(transport)) as comm:
            x = np.arange(MiB + MiB // 2)
            if comm.rank == 0:
                await comm.recv(1)
                await comm.send(x, 1)
                x[:] = 0  # The call has ended, so this changes nothing.
                flag.touch()
            else:
                await comm.send(None, 0)
                while not flag.exists():
                    time.sleep(0.01)
                assert np.array_equal(await comm.recv(0), x)

    processes.check(2, main, transport)


@pytest.mark.gigabytes
def test_memory_is_bounded_at_both_ends_while_the_reader_stalls(processes, transport):
    async def main(transport):
        async with open_world(config_for(transport)) as comm:
            x = np.ones(MiB, np.uint8)
            before = peak_memory()
            if comm.rank == 1:
                time.sleep(0.5)
                await trio.sleep(0.5)
            for _ in range(1024):
                await (comm.recv_into(x, 0) if comm.rank else comm.send(x, 1))
            assert peak_memory() - before < 48 * MiB

    processes.check(2, main, transport)


async def test_two_large_sends_to_each_other_are_named_a_deadlock(caplog):
    async def main(comm):
        await comm.send(np.zeros(100 * 10**6, np.uint8), 1 - comm.rank)

    with pytest.raises(NexusError, match=r"deadlock.*Use sendrecv"):
        await run_local(2, main, config=Config(timeout=3))
    assert "is stuck: a likely deadlock" in caplog.text


async def test_a_long_wait_is_logged_with_its_peer_and_tag(autojump_clock, caplog):
    async def sender(comm):
        await trio.sleep(29)
        assert not caplog.records
        await trio.sleep(2)
        await comm.send(None, 1, tag=5)

    await pair(sender, lambda comm: comm.recv(0, tag=5))
    ((_, level, text),) = caplog.record_tuples
    assert level == logging.WARNING
    assert text.startswith("rank 1 (host ")
    assert "waited 30 s in recv from rank 0 (host " in text
    assert text.endswith("with tag 5")


# Cancellation


async def cancel_when(condition, async_fn, *args):
    """Return whether the call was cancelled. Looks at `condition` between any two steps."""
    with trio.CancelScope() as scope:

        class Canceller(trio.abc.Instrument):
            def after_task_step(self, task):
                if condition():
                    scope.cancel()

        trio.lowlevel.add_instrument(canceller := Canceller())
        try:
            await async_fn(*args)
        finally:
            trio.lowlevel.remove_instrument(canceller)
    return scope.cancelled_caught


@pytest.mark.parametrize("length", [MiB + MiB // 2, 4 * MiB], ids=["on credit", "offered"])
@pytest.mark.parametrize("progress", [0, 1, 3 * MiB])
@pytest.mark.parametrize("transport", SHM_AND_TCP)
async def test_a_cancelled_send_delivers_nothing(config, length, progress, monkeypatch):
    # A send on credit that runs out of patience ends in one step, and is then past cancelling.
    monkeypatch.setattr("nexus_trio._engine.messages.exchange._PATIENCE", math.inf)

    async def sender(comm):
        for _ in range(3):  # More than max_unread, so the credit must have come back.
            goal = comm.stats()[1].bytes_sent + progress
            assert await cancel_when(
                lambda goal=goal: comm.stats()[1].bytes_sent >= goal, comm.send, np.ones(length), 1
            )
        await comm.send(np.full(length, 2.0), 1)
        await comm.send(np.ones(MiB), 1, tag=1)
        await comm.send(None, 1, tag=2)

    async def receiver(comm):
        buffer = np.zeros(length)
        await comm.recv_into(buffer, 0)
        assert (buffer == 2).all()
        await comm.recv(0, tag=2)
        await comm.recv(0, tag=1)

    await pair(sender, receiver, config)


@pytest.mark.parametrize("into", [True, False], ids=["recv_into", "recv"])
@pytest.mark.parametrize("progress", [0, 1, 3 * MiB])
@pytest.mark.parametrize("transport", SHM_AND_TCP)
async def test_a_cancelled_receive_loses_nothing_and_lets_go_of_its_buffer(config, into, progress):
    values = [np.arange(3, dtype="i1"), np.arange(3 * MiB)]

    async def receiver(comm):
        buffers = [np.zeros(3, "i1"), np.zeros(3 * MiB, int)[::-1]]
        receive = (comm.recv_into, buffers, 0) if into else (comm.recv, 0)
        assert await cancel_when(lambda: comm.stats()[0].bytes_received >= progress, *receive)
        buffers[0][:] = buffers[1][:] = -1
        assert all(map(np.array_equal, await comm.recv(0), values))
        assert (buffers[1] == -1).all()

    await pair(lambda comm: comm.send(values, 1), receiver, config)


async def test_a_cancelled_sendrecv_loses_no_incoming_message():
    async def first(comm):
        got = comm.stats()[1].bytes_received
        assert await cancel_when(
            lambda: comm.stats()[1].bytes_received > got, comm.sendrecv, bytes(17 * MiB), 1, 1
        )
        assert await comm.recv(1) == "kept"
        await barrier(comm)

    async def second(comm):
        await wait_all_tasks_blocked()
        await comm.send("kept", 0)
        await barrier(comm)

    await pair(first, second)


# A peer that has left


async def test_what_a_rank_sent_before_it_left_arrives_and_then_waiting_for_it_raises(caplog):
    async def stayer(comm):
        await wait_all_tasks_blocked()
        assert await comm.recv(1) == "last words"
        await comm.send("fits", 1)
        for call in (lambda: comm.recv(1), comm.recv_any, lambda: comm.send(bytes(17 * MiB), 1)):
            with pytest.raises(PeerFailed, match=r"rank 1 .* has left"):
                await call()

    await pair(stayer, lambda comm: comm.send("last words", 0))
    assert "leaves 1 message(s) unread" in caplog.text


async def test_a_message_costs_nothing_for_the_receives_that_wait_on_other_tags(monkeypatch):
    count, looks, ready = 200, itertools.count(), Receive.ready
    monkeypatch.setattr(Receive, "ready", lambda self: (next(looks), ready(self))[1])

    async def send(comm):
        await wait_all_tasks_blocked()
        for tag in range(count):
            await comm.send(None, 1, tag=tag)

    async def receive(comm):
        async with trio.open_nursery() as nursery:
            for tag in range(count):
                nursery.start_soon(lambda tag=tag: comm.recv(0, tag=tag))

    await pair(send, receive)
    assert count <= next(looks) < 10 * count
