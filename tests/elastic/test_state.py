"""What a joiner's state is filled with."""

from collections import Counter, OrderedDict, UserDict, defaultdict

import trio

from nexus_elastic import open_elastic_world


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
