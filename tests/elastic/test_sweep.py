import pytest
import trio

from .scenario import live


# The last test here runs the first 20. In 1748, a chunk goes with its link before it is read.
@pytest.mark.sim_seeds([*range(20, 60), 1748])
async def test_survivors_hold_one_right_history_whatever_befalls_them(sim_seed):
    await live(sim_seed)


@pytest.mark.exhaustive
@pytest.mark.sim_seeds(range(60, 300))
async def test_so_they_do_with_more_seeds(sim_seed):
    await live(sim_seed)


def test_most_of_the_random_lives_come_to_their_last_step():
    """Or else the sweep would pass with a world that always gives up."""
    assert sum(trio.run(live, seed) for seed in range(20)) >= 15
