"""Registered types and records in `state`, in steps that run again, and in checkpoints."""

import threading
from datetime import date
from decimal import Decimal
from functools import partial

import numpy as np
import pytest
import trio
from hypothesis import given, settings

from nexus_collectives import all_reduce
from nexus_elastic import open_elastic_world
from nexus_elastic.training import load_weights
from nexus_elastic.training._checkpoints import file_format
from nexus_elastic.training._nested import on_host, snapshot
from nexus_trio import ConfigError, register_type
from nexus_trio._arrays import registry
from support import models
from support.simulated import simulate
from support.values import Box, Colour, Sealed, Slotted, Wrapped, is_same, values

ORIGIN = Sealed(0)


async def test_a_joiner_gets_them_and_a_failed_attempt_takes_them_back():
    async def step(comm, state):
        state["box"].label += 1
        state["box"].contents["n"] += 1
        state["slotted"]._hidden += 1
        state["wrapped"].inside += 1
        await trio.sleep(1)
        await all_reduce(comm, 1)

    async def main():
        box = Box(0, np.zeros(2, [("n", "i4"), ("nan", "f4")]))
        box.contents["nan"] = np.nan
        records = box.contents
        state = {"box": box, "slotted": Slotted(0), "wrapped": Wrapped(np.zeros(1)), "at": ORIGIN}
        async with open_elastic_world(state) as world:
            while box.label < 8:
                await world.step(step, state)
                state["at"], state["colour"] = Sealed(date(2000, 1, box.label)), Colour.GREEN
        counts = records["n"].tolist(), state["slotted"]._hidden, state["wrapped"].inside[0]
        return counts, state["at"], state["colour"], ORIGIN.contents

    def plan(sim):
        sim.crash(0, at=1.5)
        sim.join(at=2.2)

    results = (await simulate(3, main, plan=plan))[1][1:]
    assert results == [(([8, 8], 8, 8), Sealed(date(2000, 1, 8)), Colour.GREEN, 0)] * 3


async def test_a_change_that_cannot_be_taken_back_raises_and_does_not_count_twice():
    class Tally:
        def __init__(self, count):
            self.read, self.add = lambda: count[0], lambda: count.append(count.pop() + 1)

    register_type(Tally, lambda tally: tally.read(), lambda count: Tally([count]))

    async def step(comm, tally):
        tally.add()
        await trio.sleep(1)

    async def main():
        async with open_elastic_world() as world:
            await world.step(step, Tally([0]))

    results = (await simulate(2, main, plan=lambda sim: sim.crash(1, at=0.5)))[1]
    assert "it changed a Tally in place" in str(results[0])


@settings(max_examples=100)
@given(values)
def test_a_checkpoint_holds_random_nested_values(tmp_path_factory, value):
    path = tmp_path_factory.getbasetemp() / "values.safetensors"
    file_format.write(path, {"state": value}, file_format.Stamp("", ()))
    assert is_same(file_format.read(path).state["state"], value, by_byte_order=False)


async def test_training_resumes_them_and_inference_needs_no_registration(tmp_path, monkeypatch):
    def fit(**options):
        async def main():
            state = {"box": Box(Decimal(0), np.zeros(1, "M8[D],U2")), "other": Wrapped(np.ones(9))}

            def count(*_):
                state["box"].label += Decimal("0.1")
                state["box"].contents["f0"] += 1

            options.update(state=state, on_update=count, save_path=tmp_path, epochs=2)
            await models.fit_points(batch_size=4, **options)
            return state["box"].label, state["box"].contents["f0"].astype(int)[0]

        return main

    first = models.succeeded(await models.simulate(2, fit(after=models.stop_at(2))))[0]
    last = models.succeeded(await models.simulate(2, fit()))
    assert 0 < first[1] < last[0][1] and last == [(Decimal(int(last[0][1])) / 10, last[0][1])] * 2

    monkeypatch.delitem(registry._latest, "support.values:Box")
    load_weights(models.linear(), tmp_path)
    (error,) = await models.simulate(
        1, partial(models.fit_points, batch_size=4, save_path=tmp_path)
    )
    assert isinstance(error, ConfigError) and "register_type(Box)" in str(error)
    with pytest.raises(ConfigError, match="register_type"):
        load_weights(models.linear(), tmp_path, state="box")


async def test_a_read_only_encoding_shows_a_change_and_one_that_fails_stops_no_step():
    class Hidden:
        def __init__(self, array):
            self.memory = array.data  # No step looks inside a memoryview.

    async def step(comm, hidden):
        hidden.memory[0] += 1
        await trio.sleep(1)

    async def main():
        async with open_elastic_world() as world:
            await world.step(lambda comm, _: all_reduce(comm, 1), object.__new__(Hidden))
            await world.step(step, Hidden(np.zeros(1)))

    register_type(Hidden, lambda hidden: np.asarray(hidden.memory.toreadonly()), Hidden)
    results = (await simulate(2, main, plan=lambda sim: sim.crash(1, at=0.5)))[1]
    assert "it changed a Hidden in place" in str(results[0])


def test_a_snapshot_of_a_state_copies_them_by_their_own_functions():
    class Labelled(list):
        def __init__(self, label, items):
            super().__init__(items)
            self.label, self.lock = label, threading.Lock()

    register_type(Labelled, lambda x: (x.label, list(x)), lambda parts: Labelled(*parts))
    state = [Labelled("t", [np.zeros(1)])]
    (copy,) = snapshot(on_host(state))
    state[0][0] += 1
    assert (type(copy), copy.label, copy) == (Labelled, "t", [0])
