"""A death changes no batch for the worse."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nexus_elastic.training import Async, Cadence, Sync
from nexus_elastic.training._data import shares
from nexus_trio.testing import Crashed
from support.models import SGD, Model, fit, order, simulate, stop_at, succeeded

sizes = st.lists(st.integers(1, 40), min_size=1, max_size=8)


def batches_of(share, size):
    while share:
        yield (batch := shares.even_batch(share, size))
        share -= batch


def test_a_share_is_cut_evenly():
    assert list(batches_of(25, 24)) == [13, 12] and list(batches_of(100, 32)) == [25] * 4


@given(st.integers(0, 300), sizes, st.sampled_from([shares.split, shares.split_leftover]))
def test_all_is_dealt_and_no_batch_of_one_is_made_that_could_be_avoided(samples, sizes, split):
    dealt = split(samples, sizes)
    assert sum(dealt) == samples and len(dealt) == len(sizes) and min(dealt) >= 0
    if samples > 1 and min(sizes) > (2 if samples % 2 else 1):
        batches = [list(batches_of(*each)) for each in zip(dealt, sizes, strict=True)]
        assert 1 not in itertools.chain(*batches)


def test_what_a_dead_rank_leaves_is_not_crumbled():
    assert shares.split_leftover(9, [16] * 3) == [9, 0, 0]
    assert shares.split_leftover(25, [16] * 3) == [13, 12, 0]


def note_batches(size, seen, **options):
    def main():
        def note(model, data):
            seen.append(data.tolist())
            return 0

        return fit(model := Model(w=0.0), SGD(model), range(size), note, **options)

    return main


@pytest.mark.parametrize("policy", [Sync(), Sync(25), Cadence(1), Async(anchor=1)], ids=repr)
@pytest.mark.parametrize(("ranks", "size"), [(4, 49), (3, 33), (2, 57)])
@pytest.mark.parametrize("death", [0.5, 1.5, 2.5])
async def test_no_death_makes_a_batch_of_one(sim, policy, ranks, size, death):
    sim.crash(1, at=death)
    options = {"batch_size": 8, "epochs": 3, "policy": policy, "pause": lambda _: 1}
    results = await sim.run(ranks, note_batches(size, seen := [], **options))
    assert isinstance(results.pop(1), Crashed) and succeeded(results)[0].samples == 3 * size
    assert min(map(len, seen)) > 1


@pytest.mark.parametrize("policy", [Sync(), Sync(6), Cadence(2), Async(anchor=2)], ids=repr)
async def test_drop_last_drops_what_does_not_fill_a_step(sim, policy):
    steps = []
    options = {"batch_size": 3, "epochs": 2, "policy": policy, "drop_last": True}
    options["after"] = lambda worker, _: steps.append((worker.steps, worker.total_steps))
    states = succeeded(await sim.run(2, note_batches(29, seen := [], **options)))
    assert {len(each) for each in seen} == {3} and (states[0].samples, max(steps)) == (48, (8, 8))
    assert sorted(itertools.chain(*seen)) == sorted(order(0, 0, 29)[:24] + order(0, 1, 29)[:24])


async def test_it_may_change_at_a_resume(tmp_path):
    seen, options = [], {"batch_size": 4, "epochs": 3, "save_path": tmp_path}
    for drop_last, after in [(True, stop_at(1)), (False, stop_at(5)), (True, None)]:
        await simulate(1, note_batches(10, seen, drop_last=drop_last, after=after, **options))
    assert (
        list(itertools.chain(*seen)) == order(0, 0, 10) + order(0, 1, 10)[:8] + order(0, 2, 10)[:8]
    )


async def test_it_refuses_to_drop_everything():
    with pytest.raises(ValueError, match="would drop all 5 samples, since one step takes 32"):
        await note_batches(5, [], drop_last=True)()


@pytest.mark.parametrize("policy", [Sync(), Sync(4), Cadence(4), Async(anchor=4)], ids=repr)
@pytest.mark.parametrize(("epochs", "samples"), [(None, 28), (2, 20)])
async def test_max_steps_ends_a_run_to_the_sample(sim, policy, epochs, samples):
    options = {"batch_size": 2, "epochs": epochs, "max_steps": 8, "policy": policy}
    for state in succeeded(await sim.run(2, note_batches(10, seen := [], **options))):
        assert (state.samples, sum(map(len, seen)), state.complete) == (samples, samples, True)
