"""To take back an attempt spares what the other tasks of the program have changed."""

import threading
from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest
import trio

from nexus_collectives import (
    barrier,
)
from nexus_elastic import open_elastic_world
from nexus_trio import call, serve
from support.lazy import torch

from .attempts import LARGE


async def fail_beside(other, own, target, way="directly"):
    """`other` runs in a task of its own, amid an attempt that has run `own` and then fails."""
    has_changed, is_done = trio.Event(), threading.Event()

    async def background():
        await has_changed.wait()
        other(target)
        is_done.set()

    async def change():
        own(target)
        has_changed.set()
        await trio.testing.wait_all_tasks_blocked()

    def change_in_thread():
        own(target)
        trio.from_thread.run_sync(has_changed.set)
        assert is_done.wait(10)

    async def fn(comm, target):
        if way == "directly":
            await change()
        elif way == "in a thread":
            await trio.to_thread.run_sync(change_in_thread)
        else:
            async with trio.open_nursery() as children:
                children.start_soon(change)
        raise ZeroDivisionError

    async with trio.open_nursery() as nursery:
        nursery.start_soon(background)
        with pytest.raises((ZeroDivisionError, RuntimeError)) as caught:
            async with open_elastic_world() as world:
                await world.step(fn, target)
    return caught.value


def put(key, value):
    return lambda target: target.__setitem__(key, value)


class Cursor:
    read = written = 0

    def state_dict(self):
        return {"read": self.read, "written": self.written}

    def load_state_dict(self, saved):
        vars(self).update(saved)

    def __repr__(self):
        return repr(self.state_dict())


CHANGES = {  # The target, the other task's change, and the attempt's.
    "list": (lambda: [0], lambda x: x.append(1), lambda x: x.append(2)),
    "untouched list": (lambda: [0, 1], list.reverse, len),
    "queue": (lambda: deque([0]), lambda x: x.append(1), deque.popleft),
    "dict": (lambda: {"a": 0, "b": 0}, lambda x: x.update(c=x.pop("a")), put("b", 2)),
    "set": (lambda: {0, 3}, lambda x: x.symmetric_difference_update({0, 1}), lambda x: x.add(2)),
    "attributes": (SimpleNamespace, lambda x: setattr(x, "a", 1), lambda x: setattr(x, "b", 2)),
    "stateful": (Cursor, lambda x: setattr(x, "read", 1), lambda x: setattr(x, "written", 2)),
    "array": (lambda: np.array([0, 0, np.nan]), put(0, 1), put(1, 2)),
    "large array": (lambda: np.zeros(LARGE), put(1, 1), len),
    "torch": (lambda: torch.zeros(2), put(0, 1), put(1, 2)),
}


@pytest.mark.parametrize("way", ["directly", "in a child task", "in a thread"])
@pytest.mark.parametrize("kind", CHANGES)
async def test_another_tasks_change_stays_and_the_attempts_own_goes(kind, way):
    make, other, own = CHANGES[kind]
    other(expected := make())
    assert type(await fail_beside(other, own, target := make(), way)) is ZeroDivisionError
    assert repr(target) == repr(expected)


@pytest.mark.parametrize("make", [lambda: {0: 0}, lambda: [0], lambda: np.zeros(1)])
async def test_it_raises_if_another_task_has_changed_what_the_attempt_changed(make):
    error = await fail_beside(put(0, 1), put(0, 2), make())
    assert "another task changed the same part" in str(error)


@pytest.mark.parametrize("length", [2, LARGE])
async def test_another_tasks_change_to_an_array_that_the_step_only_names_stays(length):
    x = np.zeros(length)
    await fail_beside(lambda _: put(1, 1)(x), lambda _: x[0], None)
    assert x[1] == 1


async def test_what_a_handler_has_stored_outlasts_a_failed_attempt(sim):
    async def work(comm):
        await trio.sleep(1)
        await barrier(comm)

    async def main():
        async def store(item):
            state["items"].append(item)

        async def send():
            for item in range(10):
                await call(world.comm, 0, "store", item)
                await trio.sleep(0.15)

        state = {"items": []}
        async with open_elastic_world(state) as world, serve(world.comm, {"store": store}):
            async with trio.open_nursery() as nursery:
                if world.comm.rank == 1:
                    nursery.start_soon(send)
                await world.step(work)
            await world.boundary()
        return state["items"]

    sim.crash(2, at=0.7)
    assert (await sim.run(3, main))[0] == list(range(10))
