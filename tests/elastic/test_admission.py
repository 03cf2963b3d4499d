"""How soon a joiner is in, and that one which fails costs nothing."""

import time

import pytest
import trio

from nexus_collectives import all_reduce
from nexus_elastic import open_elastic_world
from support.crew import Crew
from support.marks import exhaustive


@pytest.mark.parametrize("policy", ["recover", "manual", "abort"])
@pytest.mark.parametrize("fault", ["state_dict", "load_state_dict"])
async def test_a_joiner_that_cannot_get_the_state_harms_no_member(sim, policy, fault):
    class Model:
        def state_dict(self):
            if fault == "state_dict" and sim.now > 0.2:
                raise OSError("the disk is gone")
            return {}

        def load_state_dict(self, saved):
            raise OSError("the disk is gone")

    async def main():
        async with open_elastic_world(Model(), on_failure=policy) as world:
            await trio.sleep(1)
            return [await world.step(all_reduce, 1) for _ in range(4)]

    sim.join(at=0.1)
    *founders, joiner = await sim.run(2, main)
    assert founders == [[2] * 4] * 2
    assert "the disk is gone" in str(joiner)


async def compute_between_steps():
    from nexus_elastic import open_elastic_world
    from support.crew import say

    state = {"step": 0}
    say(calling=True)
    async with open_elastic_world(state) as world:
        while True:
            size = await world.step(all_reduce, 1)
            state["step"] += 1
            say(step=state["step"], size=size)
            if size == 3:
                break
            time.sleep(1.5)


@pytest.mark.parametrize(
    ("scheme", "settings"),
    [
        ("", {"transports": "tcp", "encrypt": 1, "unreachable_timeout": 1}),
        exhaustive("", {}),
        exhaustive("quic://", {"transports": "quic"}),
    ],
)
def test_a_joiner_is_in_within_three_steps_of_members_that_compute_between_them(
    processes, free_address, scheme, settings
):
    crew = Crew(processes, scheme + free_address, size=2, **settings)
    founders = [crew.start([compute_between_steps], rank=rank) for rank in range(2)]
    founders[0].wait_for("step")
    joiner = crew.start([compute_between_steps])
    joiner.wait_for("calling")
    before = founders[0].steps[-1]["step"]
    assert [each.wait() for each in (*founders, joiner)] == [0, 0, 0], joiner.stderr
    assert joiner.steps[0]["step"] <= before + 3
