"""A step that runs again gives the right value, or its mistake raises the first time."""

import dataclasses
import functools
import gc
import random
import tracemalloc
import weakref
from collections import Counter, deque

import numpy as np
import pytest
import trio

from nexus_collectives import (
    Quantize8,
    RandomK,
    TopK,
    all_reduce,
    all_reduce_compressed,
    all_reduce_many,
    barrier,
    broadcast,
)
from nexus_elastic import open_elastic_world
from nexus_elastic._rollback import Rollback
from support import MiB
from support.lazy import nn, torch

from .attempts import LARGE, check_at_each_frame, committed, undone, write

# Collectives


@pytest.mark.parametrize("library", ["numpy", "torch"])
@pytest.mark.parametrize("length", [4, LARGE])
async def test_a_reduction_in_place_gives_the_right_value(library, length):
    async def average(comm, x):
        flat = await all_reduce(comm, x.reshape(-1))
        flat /= 2
        x += 1

    def program(world, state):
        x = (np if library == "numpy" else torch).ones((1, length))

        async def step():
            await world.step(average, x)
            return x.min(), x.max()

        return step

    await check_at_each_frame(program)


async def test_every_kind_of_call_has_its_writes_taken_back():
    def program(world, state):
        hidden = iter([np.full(6, world.comm.rank + 1.0)] * 100)  # No search can find this.

        async def everything(comm):
            x = next(hidden)
            await all_reduce(comm, x[2:4], out=x[:2])
            async with trio.open_nursery() as nursery:
                nursery.start_soon(all_reduce_many, comm, [x[1:3], x[4:]])
            await comm.sendrecv(
                x[:3] * 2, (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size, out=x[3:]
            )
            await broadcast(comm, x[::2])
            return x

        return functools.partial(world.step, everything)

    await check_at_each_frame(program)


class Dithered:
    """A compressor of the program's own, which changes all that it has in place."""

    def __init__(self):
        self.residual, self.inner = None, RandomK(0.5)
        self.dice, self.history = np.random.default_rng(0), np.zeros(LARGE)

    def compress(self, values):
        self.history += self.dice.random()
        return self.inner.compress(values + self.history[0])

    def add_to(self, total, payload):
        self.inner.add_to(total, payload)


@pytest.mark.parametrize("make", [lambda: TopK(0.3), lambda: RandomK(0.3), Quantize8, Dithered])
async def test_a_compressor_starts_again_from_what_it_was(make):
    def program(world, state):
        compressor = make()

        async def compress(comm):
            x = await all_reduce_compressed(comm, np.arange(8.0) + comm.rank, compressor)
            return x, compressor.residual

        return functools.partial(world.step, compress)

    await check_at_each_frame(program, steps=2)


def test_the_copy_of_an_array_that_the_step_made_goes_with_that_array():
    def churn():
        for _ in range(20):
            write(np.ones(MiB, np.uint8))
        return tracemalloc.get_traced_memory()[1]

    tracemalloc.start()
    try:
        assert committed(churn) < 5 * MiB
    finally:
        tracemalloc.stop()


def test_a_torch_tensor_is_put_back_for_as_long_as_its_memory_lives():
    hidden = iter([kept := torch.zeros(2, 3)])

    def change():
        write(next(hidden).data[:, 1])
        write(own := torch.zeros(3))
        storage = weakref.ref(own.untyped_storage())
        del own
        assert storage() is None

    undone(change)
    assert not kept.any()


def test_numpy_memory_is_put_back_after_the_torch_tensor_that_borrowed_it_has_gone():
    hidden = iter([kept := np.zeros(3)])
    undone(lambda: write(torch.from_numpy(next(hidden))))
    assert not kept.any()


def test_a_committed_steps_copies_make_room_for_the_next_at_once():
    x = np.zeros(8 * MiB, np.uint8)
    gc.disable()
    try:
        committed(write, x)
        tracemalloc.start()
        for _ in range(2):
            committed(write, x)
            committed(lambda hidden: write(hidden()), iter([x]).__next__)
        assert tracemalloc.get_traced_memory()[1] < MiB
        for size in range(20):  # Copies of other sizes take the place of older ones.
            committed(write, np.zeros(8 * MiB + size, np.uint8))
        assert tracemalloc.get_traced_memory()[0] < 65 * MiB
    finally:
        tracemalloc.stop()
        gc.enable()


async def test_a_task_that_outlives_the_attempt_is_not_recorded(nursery):
    x = np.zeros(1)

    async def later():
        write(x)

    with Rollback(None).record(barrier, ()) as journal:
        nursery.start_soon(later)
    await trio.testing.wait_all_tasks_blocked()
    journal.undo()
    assert x == 7


async def test_a_task_that_outlives_the_attempt_does_not_keep_its_copies(nursery):
    with Rollback(None).record(barrier, ()) as journal:
        nursery.start_soon(trio.sleep_forever)
    journal = weakref.ref(journal)
    assert journal() is None


def test_a_step_inside_a_step_of_another_world_is_taken_back_with_it():
    hidden = iter([x := np.zeros(1)])
    undone(lambda: committed(write, next(hidden)))
    assert x == 0


# Arguments and state


@dataclasses.dataclass(slots=True)
class Tally:
    count: int
    parts: list


class Cursor:
    def __init__(self):
        self.position, self.seen, self.loads = 0, [], 0

    def state_dict(self):
        return {"position": self.position, "seen": self.seen}

    def load_state_dict(self, saved):
        self.position, self.loads = saved["position"], self.loads + 1
        self.seen.clear()
        self.seen.extend(saved["seen"])


async def test_what_a_step_changes_in_its_arguments_and_the_state_is_put_back_in_place():
    def program(world, state):
        weights, log, cursor = np.ones(2), [0], Cursor()
        state |= {"step": 0, "old": 1, "deep": ({"weights": weights}, log), "cursor": cursor}
        args = (Tally(0, [set()]), deque([1], 2), Counter("a"), bytearray(b"a"))
        dice = (np.random.default_rng(0), np.random.RandomState(0), random.Random(0))

        async def change(comm, tally, recent, words, text, dice):
            state["step"] += state.pop("old", 5)
            state["deep"][0]["weights"] *= 2
            log.append([each.random() for each in dice])
            cursor.position += 1
            cursor.seen.append(comm.size)
            tally.count += 1
            tally.parts[0].add(comm.size)
            recent.append(comm.size)
            words.update("ab")
            text += b"b"
            await barrier(comm)

        async def step():
            await world.step(change, *args, dice)
            return list(state), state["step"], weights, log, cursor.state_dict(), args

        return step

    await check_at_each_frame(program, steps=2)


@pytest.mark.parametrize("where", ["state", "closure", "both"])
async def test_a_torch_model_learns_as_if_no_attempt_had_failed(where):
    def program(world, state):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        data = torch.rand(3, 2) + world.comm.rank
        if where != "closure":
            state["model"] = model
        if where == "state":
            state["optimizer"] = optimizer

        async def learn(comm):
            model(data)[0].sum().backward()  # It adds to the last step's gradients.
            await all_reduce_many(comm, [each.grad for each in model[0].parameters()])
            await all_reduce_many(comm, [each.grad for each in model[1].parameters()])
            optimizer.step()

        async def step():
            await world.step(learn)
            return model.state_dict(), [each.grad.tolist() for each in model.parameters()]

        return step

    await check_at_each_frame(program, steps=2)


def test_an_object_is_loaded_only_if_it_has_changed():
    cursor = Cursor()
    undone(lambda: cursor.seen.append(1), state=cursor)
    assert (cursor.seen, cursor.loads) == ([], 0)
    undone(lambda: setattr(cursor, "position", 1), state=cursor)
    assert (cursor.position, cursor.loads) == (0, 1)


async def test_a_step_that_raises_or_is_cancelled_has_changed_nothing(sim):
    async def change(comm, x, then):
        x += 1
        await then()

    async def main():
        async with open_elastic_world() as world:
            with pytest.raises(ZeroDivisionError):
                await world.step(change, x := np.zeros(1), lambda: 1 / 0)
            with trio.move_on_after(1):
                await world.step(change, x, trio.sleep_forever)
        return x[0]

    assert await sim.run(1, main) == [0]


async def test_channels_and_a_closures_counters_are_left_alone():
    send, receive = trio.open_memory_channel(1)
    attempts = []
    undone(lambda channel: (channel.send_nowait(1), attempts.append(1)), send)
    assert (receive.receive_nowait(), attempts) == (1, [1])


class Trainer:
    def __init__(self):
        self.steps, self.small, self.large = 0, np.zeros(2), np.zeros(LARGE)

    def learn(self):
        self.steps += 1
        for name in "small", "large":
            getattr(self, name)[1] -= 1


@pytest.mark.parametrize("way", ["argument", "self", "partial"])
def test_an_object_of_the_programs_own_class_is_put_back(way):
    trainer, rollback = Trainer(), Rollback(None)
    call = {
        "argument": (lambda each: each.learn(), trainer),
        "self": (trainer.learn,),
        "partial": (functools.partial(Trainer.learn, self=trainer),),
    }[way]
    for steps in range(3):
        undone(*call, rollback=rollback)
        assert (trainer.steps, trainer.small[1], trainer.large[1]) == (steps, -steps, -steps)
        committed(*call, rollback=rollback)


@pytest.mark.parametrize("iterator", [iter([1]), (each for each in [1])], ids=["list", "generator"])
def test_an_iterator_is_refused_as_an_argument(iterator):
    with pytest.raises(TypeError, match="Take its next item before the step"):
        committed(next, iterator)


# Large arrays


@pytest.mark.parametrize("pieces", [1, 128])
def test_a_large_state_that_is_only_read_is_not_copied(pieces):
    state = {"model": [np.ones(64 * MiB // pieces, np.uint8) for _ in range(pieces)]}
    tracemalloc.start()
    try:
        committed(lambda: state["model"][0][0], state=state)
        assert tracemalloc.get_traced_memory()[1] < 9 * MiB
    finally:
        tracemalloc.stop()
    assert all(each.flags.writeable for each in state["model"])


MISTAKES = {
    "one element": lambda x, older: x.__setitem__(1, 5),
    "one element of an older view": lambda x, older: older.__setitem__(1, 5),
    "through an older view": lambda x, older: older.__iadd__(1),
    "before a collective": lambda x, older: (older.__iadd__(1), write(x)),
}


@pytest.mark.parametrize("mistake", MISTAKES)
@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_a_direct_change_to_a_large_array_raises_the_first_time(library, mistake):
    x = np.zeros(LARGE) if library == "numpy" else torch.zeros(2 * LARGE)
    older = x[:] if library == "numpy" else x.data
    with pytest.raises(ValueError, match="Compute into a new array"):
        committed(lambda: MISTAKES[mistake](x, older), state={"x": x})
    x += 1


def test_a_direct_change_to_a_large_torch_tensor_raises_also_in_an_attempt_that_fails():
    def change(x):
        x += 1
        raise ConnectionError

    with pytest.raises(ValueError, match="Compute into a new array"):
        committed(change, torch.zeros(2 * LARGE))


@pytest.mark.parametrize("view", [np.s_[:], np.s_[:, ::2]])
def test_a_sparse_change_that_begins_late_raises_within_twice_as_many_steps(view):
    x, rollback = np.zeros((LARGE, 4))[view], Rollback(None)

    def change(x, by):
        x[1, 1] += by

    for by in 0, 0, 1:
        committed(change, x, by, rollback=rollback)
    with pytest.raises(ValueError, match="Compute into a new array"):
        committed(change, x, 1, rollback=rollback)


def test_a_large_argument_and_its_views_stay_writable():
    x = np.zeros(LARGE)
    assert committed(lambda x: np.ctypeslib.as_ctypes(x)[0], x) == 0
    assert committed(lambda x: x[::2], x).flags.writeable


def test_a_large_torch_argument_can_still_be_resized():
    committed(len, x := torch.zeros(4 * LARGE, dtype=torch.bfloat16))
    x.resize_(8 * LARGE)


# Real processes


async def reduce_while_one_dies(on_gpu):
    import os

    from nexus_elastic import open_elastic_world
    from support.gpus import open_gpu

    gpu = open_gpu() if on_gpu else None
    put, get = (gpu.put, gpu.get) if on_gpu else (np.array, np.array)

    async def reduce(comm, *arrays):
        await all_reduce_many(comm, arrays)
        if comm.rank == 2:
            os._exit(0)

    async with open_elastic_world() as world:
        await world.step(reduce, *(arrays := [put(np.ones(4)), put(np.ones(MiB))]))
        print([np.unique(get(each)).tolist() for each in arrays])


def test_survivors_get_their_own_sum_when_a_process_dies_after_the_reduction(processes):
    assert processes.check(3, reduce_while_one_dies, False).stdout.count("[[2.0], [2.0]]") == 2


def test_gpu_arrays_are_put_back_too(processes, gpu):
    job = processes.check(3, reduce_while_one_dies, True, env=gpu)
    assert job.stdout.count("[[2.0], [2.0]]") == 2
