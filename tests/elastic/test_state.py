"""What a joiner's state is filled with."""

import functools
import operator
from collections import Counter, OrderedDict, UserDict, defaultdict, deque, namedtuple

import numpy as np
import pytest
import trio

from nexus_collectives import barrier
from nexus_elastic import open_elastic_world
from nexus_trio import NexusError
from support.lazy import nn, torch
from support.simulated import simulate


async def test_a_joiners_containers_are_of_the_members_types(sim):
    async def main():
        own = {"mine": UserDict(), "custom": defaultdict(lambda: 7), "counts": Counter()}
        state = {"step": 0, "changed": OrderedDict(), **own}
        async with open_elastic_world(state) as world:
            while state["step"] < 5:
                await world.boundary()
                if state["step"] == 0:
                    state |= {"changed": Counter("a"), "new": {"lists": defaultdict(list)}}
                for each in own.values():
                    each["a"] = each.get("a", 0) + 1
                state["step"] += 1
                await trio.sleep(1)
        assert all(state[name] is each for name, each in own.items())
        return repr(state | {"custom": state["custom"]["missing"]})

    sim.join(at=1.5)
    member, joiner = await sim.run(1, main)
    assert joiner == member
    assert "'changed': Counter({'a': 1})" in joiner


async def join(make, change):
    """A member's state after `change`, and a joiner's with a shallow copy of what it was."""

    async def main():
        before = dict(state := make())
        async with open_elastic_world(state) as world:
            if world.epoch == 0:
                change(state)
                await trio.sleep(1)
            await world.boundary()
            await world.boundary()
        return state, before

    _, (member, joiner) = await simulate(1, main, plan=lambda sim: sim.join(at=0.5))
    assert not isinstance(member, Exception), member
    return member[0], joiner


class Cursor:
    position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, saved):
        self.position = saved["position"]

    def __repr__(self):
        return f"Cursor({self.position})"


Pair = namedtuple("Pair", "array items")


async def test_a_joiners_own_objects_are_filled_at_any_depth():
    def parts(state):
        array, items = state["pair"]
        return array, items, *items[:5]

    def make():
        items = [np.zeros((2, 2)).T, set(), deque([0], 2), bytearray(), Cursor()]
        made.append(parts(state := {"pair": Pair(np.zeros(2), items)}))
        return state

    def change(state):
        array, items, matrix, seen, recent, text, cursor = parts(state)
        array += 1
        matrix[0] = 2
        items.append([3])
        seen.add(4)
        recent.extend([5, 6])
        text += b"7"
        cursor.position = 8

    made = []
    member, (joiner, _) = await join(make, change)
    assert repr(joiner) == repr(member)
    assert all(map(operator.is_, parts(joiner), made[1]))


async def test_what_cannot_hold_the_members_value_is_replaced():
    def make():
        points = np.zeros(4)
        state = {"points": points, "view": points[:2], "frozen": np.broadcast_to(0.0, 2)}
        state |= {name: np.zeros(2) for name in ("shape", "dtype", "kind")}
        return state | {"deque": deque(maxlen=1), "cursor": Cursor()}

    def change(state):
        state.update(view=np.ones(2), frozen=np.arange(2.0), shape=np.ones(1), kind=[1, 1])
        state.update(dtype=np.ones(2, int), deque=deque([1, 2]), cursor=None)

    member, (joiner, _) = await join(make, change)
    assert repr(joiner) == repr(member)


async def test_views_of_one_array_stay_views_of_it():
    def make():
        return {"head": (flat := np.zeros(4))[:2], "flat": flat}

    _, (joiner, before) = await join(make, lambda state: state["flat"].fill(1))
    assert joiner["head"] is before["head"] and joiner["head"].tolist() == [1, 1]


@pytest.mark.parametrize("kind", [np.array, list])
async def test_two_entries_are_one_object_on_the_joiner_if_they_are_on_the_members(kind):
    def make():
        shared = kind([0])
        return {"a": shared, "parted": shared, "b": kind([0]), "joined": kind([0])}

    def change(state):
        state["b"][0] = 2
        state.update(parted=kind([1]), joined=state["b"], new=(state["b"],))

    member, (joiner, before) = await join(make, change)
    assert repr(joiner) == repr(member)
    assert joiner["a"] is before["a"]
    assert joiner["joined"] is joiner["new"][0] is joiner["b"] is before["b"]


async def test_torch_parameters_are_filled_in_place_and_stay_parameters():
    def make():
        return {"own": nn.Parameter(torch.zeros(2)), "half": torch.zeros(2, dtype=torch.bfloat16)}

    def change(state):
        state["own"].data += 1
        state["half"] += 2
        state["new"] = nn.Parameter(torch.ones(1))

    member, (joiner, before) = await join(make, change)
    assert repr(joiner) == repr(member)
    assert all(joiner[name] is each for name, each in before.items())


async def test_a_joiner_that_has_no_object_for_a_state_dict_says_so():
    _, joiner = await join(dict, lambda state: state.update(cursors=[Cursor()]))
    assert isinstance(joiner, TypeError) and "state['cursors'][0] has a state_dict" in str(joiner)


class Broken(Cursor):
    def __init__(self, error):
        self._error = error

    def state_dict(self):
        raise self._error


def cycle():
    (items := []).append(items)
    return items


UNFIT = {
    "surrogates not allowed": lambda: "caf\udce9",
    "UnicodeEncodeError": lambda: {"caf\udce9": 1},
    "holds itself": cycle,
    "100 deep": lambda: functools.reduce(lambda inner, _: [inner], range(5000), []),
    "not object": object,
    "OSError: caf": lambda: Broken(OSError("caf\udce9")),
    "MemoryError": lambda: Broken(MemoryError()),
    "RecursionError": lambda: Broken(RecursionError()),
    "NexusError": lambda: Broken(NexusError("of another world")),
}


@pytest.mark.parametrize("cause", UNFIT)
async def test_state_that_cannot_be_sent_harms_no_member(sim, cause):
    async def main():
        async with open_elastic_world(state := {}) as world:
            state["last"] = [0, UNFIT[cause]()]
            for _ in range(4):
                await world.step(barrier)
                await trio.sleep(1)
        return world.comm.size

    sim.join(at=0.5)
    *members, joiner = await sim.run(2, main)
    assert members == [2, 2]
    assert isinstance(joiner, TypeError)
    assert "state['last'][1]" in str(joiner) and cause in str(joiner)


@pytest.mark.parametrize("cause", UNFIT)
async def test_state_that_cannot_be_sent_is_refused_as_the_world_opens(cause):
    with pytest.raises(TypeError, match=rf"to a joiner: state\['last'\].*{cause}"):
        async with open_elastic_world({"last": UNFIT[cause]()}):
            pass


async def test_a_key_that_cannot_be_shown_does_not_hide_the_cause():
    _, joiner = await join(dict, lambda state: state.update({10**5000: object()}))
    assert isinstance(joiner, TypeError) and "not object" in str(joiner)


async def test_a_torch_tensor_that_the_joiner_lacks_still_requires_a_gradient():
    _, (state, _) = await join(dict, lambda state: state.update(w=torch.ones(2).requires_grad_()))
    assert state["w"].requires_grad
