"""Ways to make an attempt at a step fail."""

import itertools

from nexus_elastic import open_elastic_world
from nexus_elastic._rollback import Rollback
from nexus_trio.lowlevel import as_array
from support import MiB
from support.simulated import simulate

LARGE = MiB // 8 + 1  # Elements of float64.


async def check_at_each_frame(program, steps=1):
    """`program(world, state)` sets up, and returns a function that makes a step and describes all
    that it has changed. With rank 2 killed at each of its frames in turn, the survivors must see
    what they do when it leaves in good order between two steps."""

    async def main(leaves_before=None):
        seen = []
        async with open_elastic_world(state := {}) as world:
            step = program(world, state)
            for index in range(steps):
                if world.comm.rank == 2 and index == leaves_before:
                    break
                seen.append(repr(await step()))
        return seen

    expected = [(await simulate(3, main, index))[1][:2] for index in range(steps + 1)]
    outcomes = set()
    for frames in itertools.count(1):

        def plan(sim, frames=frames):
            sim.crash(2, after_frames=frames)

        _, results = await simulate(3, main, plan=plan, require_faults=False)
        if isinstance(results[2], list):
            break
        if not any(isinstance(each, Exception) for each in results[:2]) or outcomes:
            assert results[:2] in expected, f"after {frames} frames"
            outcomes.add(expected.index(results[:2]))
    assert outcomes >= set(range(steps))


def write(value, fill=7):
    """As a collective does."""
    as_array(value, writable=True)[...] = fill


def undone(fn, *args, state=None, rollback=None):
    with (rollback or Rollback(state)).record(fn, args) as journal:
        fn(*args)
    journal.undo()


def committed(fn, *args, state=None, rollback=None):
    with (rollback or Rollback(state)).record(fn, args):
        return fn(*args)
