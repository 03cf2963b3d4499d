"""The arithmetic of the local policies. The expected values are worked out by hand, in comments."""

import numpy as np
import pytest
import trio

from nexus_elastic.training import Async, Cadence, DiLoCo, SlowMo, Sync, open_worker
from nexus_elastic.training._pacing import Pace, quotas, shorten
from nexus_trio.testing import open_simulation
from support.models import SGD, Model, fit, fit_points, read_metrics, succeeded


async def walk(strides, size, **options):
    """Each step moves a rank's weight by its stride. Returns the weight after each, and the end."""
    model, path = Model(w=0.0), []
    async with open_worker(model, SGD(model, lr=1), range(size), batch_size=1, **options) as worker:
        while await worker.next_plan():
            while await worker.next_batch():
                await trio.sleep(1)
                model.grads["w"] = -strides[worker.comm.rank]
                await worker.step(0)
                path.append(float(model.params["w"]))
        return path, float((await worker.finish()).params["w"])


# Five samples on two ranks: 3 steps to 3, and 2 steps to 20.
@pytest.mark.parametrize(
    ("gamma", "expected"),
    [(1, (3 * 3 + 2 * 20) / 5), (0, (3 + 20) / 2), (2, (9 * 3 + 4 * 20) / 13), (5000, 3)],
)
async def test_ranks_weigh_by_their_steps(sim, gamma, expected):
    results = await sim.run(2, lambda: walk([1, 10], 5, policy=Cadence(gamma=gamma)))
    assert [end for _, end in results] == pytest.approx([expected] * 2)


async def test_an_idle_rank_weighs_nothing_even_with_equal_weights(sim):
    results = await sim.run(3, lambda: walk([1, 10, 100], 2, policy=Cadence(gamma=0)))
    assert results == [([5.5], 5.5), ([5.5], 5.5), ([], 5.5)]


# In each epoch the average is 2 above the last, so g = -2. With a momentum of 0.5, v is -2, -3 and
# -3.5. With 0.9 it is -2, -3.8 and -5.42, and 0.9 v + g is -3.8, -5.42 and -6.878.
@pytest.mark.parametrize(
    ("outer", "expected"),
    [
        (None, [2, 4, 6]),
        (SlowMo(), [2, 5, 8.5]),
        (SlowMo(lr=0.1), [0.2, 0.5, 0.85]),
        (DiLoCo(), [2.66, 6.454, 11.2686]),
    ],
    ids=repr,
)
async def test_outer_optimizers(sim, outer, expected):
    results = await sim.run(2, lambda: walk([1, 3], 2, epochs=3, policy=Cadence(outer=outer)))
    assert [path for path, _ in results] == [pytest.approx(expected)] * 2


async def test_a_joiner_and_a_resumed_run_carry_on_the_outer_momentum(tmp_path):
    options = {"policy": Cadence(outer=SlowMo()), "save_path": tmp_path}
    async with open_simulation() as sim:
        sim.join(at=0.5)
        sim.crash(0, at=2.5)
        assert (await sim.run(1, lambda: walk([2, 2], 1, epochs=3, **options)))[1] == ([8.5], 8.5)
    async with open_simulation() as sim:  # The next v is -3.75.
        assert await sim.run(1, lambda: walk([2], 1, epochs=4, **options)) == [([12.25], 12.25)]


async def test_async_blends_an_average_into_the_steps_taken_meanwhile(sim):
    """Step 1 ends at 1 and 9, which are sent: their mean is 5. Step 2 ends at 2 and 18, and there
    the blend adds (5 - 1) / 4 and (5 - 9) / 4, giving 3 and 17. That was the last batch, so these
    are averaged to 10, and blended to 4.75 and 15.25. `finish` goes all the way."""
    results = await sim.run(2, lambda: walk([1, 9], 4, policy=Async(0.25, anchor=1)))
    assert results == [([1, 4.75], 10), ([9, 15.25], 10)]


async def test_async_takes_only_one_quota_of_steps_while_an_average_is_held_up(sim):
    steps = []

    def after(worker, outcome):
        if worker.comm.rank == 0:
            steps.append(sim.now)

    sim.stall(1, 100, at=0.5)
    options = {"policy": Async(anchor=3), "batch_size": 1, "pause": lambda _: 1, "after": after}
    succeeded(await sim.run(2, lambda: fit_points(40, **options)))
    assert sum(when < 100 for when in steps) == 5  # And the sixth waits.


@pytest.mark.parametrize("policy", [Sync(), Cadence(), Async()], ids=repr)
async def test_float_buffers_get_a_plain_mean_and_a_count_its_largest(sim, policy):
    async def main():
        table = np.array([0.1, -np.inf, 1 / 3], np.float32)
        model = Model({"mean": np.zeros(1), "count": np.zeros(1, int), "table": table}, w=0.0)
        async with open_worker(model, SGD(model), range(3), batch_size=1, policy=policy) as worker:
            await worker.next_plan()
            while await worker.next_batch():
                model.buffers["mean"] = model.buffers["mean"] + [1, 2, 6][worker.comm.rank]
                model.buffers["count"] += worker.comm.rank
                await worker.step(0, weight=1 + worker.comm.rank)
            buffers = (await worker.finish()).buffers
            assert buffers["table"].tobytes() == np.float32([0.1, -np.inf, 1 / 3]).tobytes()
            return buffers["mean"][0], buffers["count"][0]

    assert await sim.run(4, main) == [(3, 2)] * 4


# The sum of i squared is 55 and that of i is 15, so the mean is (33, 44), of length 55.
@pytest.mark.parametrize(("limit", "expected"), [(None, [-33, -44]), (10, [-6, -8])])
async def test_sync_weighs_gradients_as_step_is_told_and_clips_the_mean(sim, limit, expected):
    async def main(max_grad_norm):
        model = Model(w=[0.0, 0.0])
        options = {"batch_size": 1, "policy": Sync(6), "max_grad_norm": max_grad_norm}
        async with open_worker(model, SGD(model, lr=1), range(6), **options) as worker:
            await worker.next_plan()
            while batch := await worker.next_batch():
                index = batch.indices[0]
                model.grads["w"][:] = [np.nan] * 2 if index == 0 else [9 * index, 12 * index]
                await worker.step(0, weight=index)
            return (await worker.finish()).params["w"]

    assert (await sim.run(2, main, limit))[0] == pytest.approx(expected)


async def test_a_gradient_that_the_ranks_measure_in_parts_is_clipped_by_its_whole_norm(sim):
    gradient = np.random.default_rng(0).normal(size=1_200_007)

    async def main():
        def loss_fn(model, data):
            model.grads.update(w=gradient[:-2] * data[0], b=gradient[-2:] * data[0])
            return 0

        model = Model(w=np.zeros(gradient.size - 2), b=[0, 0])
        result = await fit(
            model, SGD(model, lr=1), range(3), loss_fn, batch_size=1, max_grad_norm=1
        )
        return np.concatenate([result.params["w"], result.params["b"]])

    for weights in await sim.run(3, main):
        np.testing.assert_allclose(weights, -gradient / np.linalg.norm(gradient), rtol=1e-8)


@pytest.mark.parametrize("policy", [Sync(), Cadence()], ids=repr)
async def test_bf16_wire_halves_the_traffic_and_rounds_only_the_step(sim, policy):
    async def main():
        model = Model(w=np.full(100_000, 1000.25))
        model.params["w"] = model.params["w"].astype(np.float32)
        sent = []

        def after(worker, _):
            sent.append(sum(each.bytes_sent for each in worker.comm.stats().values()))

        def loss_fn(model, data):
            model.grads["w"][:] = [512, 2, 2, 0][data[0]]
            return 0

        options = {"batch_size": 1, "epochs": 2, "policy": policy, "bf16_wire": True}
        state = await fit(model, SGD(model, lr=1), range(4), loss_fn, after=after, **options)
        return sent[1] - sent[0], set(state.params["w"].tolist())

    for sent, values in succeeded(await sim.run(4, main)):
        assert sent == pytest.approx(2 * 3 / 4 * 200_000, rel=0.02)
        assert values == {1000.25 - 2 * 129}  # 128 + 0.5 + 0.5 in bfloat16 alone would be 128.


def test_quotas_follow_the_speeds_up_to_a_cap():
    assert quotas(10, [1, 3, 3, 2.4, None, 0.001]) == [30, 10, 10, 12, 10, 640]
    assert quotas(1, [None, None]) == quotas(1, [0, 0]) == [1, 1]


def test_an_epochs_tail_is_cut_so_that_the_ranks_end_together():
    assert shorten([30, 10, 10], [2, 2, 2], 1000) == [30, 10, 10]
    assert shorten([30, 10, 10], [2, 2, 2], 50) == [15, 5, 5]
    assert shorten([10, 30, 10], [2, 2, 2], 3) == [0, 2, 0]
    assert shorten([1, 1, 1], [4, 4, 4], 5) == [1, 1, 0]


def test_the_anchor_grows_only_while_averaging_is_dear():
    def anchor(averaging, full=True):
        return Pace(10).adjust(working=19, averaging=averaging, divergence=0, full=full).anchor

    assert [anchor(0.5), anchor(1), anchor(1.5), anchor(50)] == [10, 10, 15, 20]
    assert anchor(50, full=False) == 10


def test_rising_divergence_holds_the_anchor_and_then_halves_it():
    pace, anchors = Pace(4), []
    for divergence in [0.01, 0.04, 0.06, 0.07, 0.065, 0.07, 0.08, 0.09, 0.1]:
        pace = pace.adjust(working=1, averaging=1, divergence=divergence, full=True)
        anchors.append(pace.anchor)
    assert anchors == [8, 16, 16, 16, 32, 32, 32, 16, 16]


async def test_a_fast_rank_does_more_instead_of_waiting(sim, tmp_path):
    options = {"batch_size": 1, "policy": Cadence(), "metrics_path": tmp_path / "m"}
    times = [1, 3, 3]
    succeeded(
        await sim.run(3, lambda: fit_points(155, pause=lambda w: times[w.comm.rank], **options))
    )
    shares = [each["shares"] for each in read_metrics(tmp_path / "m", "average")]
    assert shares == [[10, 10, 10], [30, 10, 10], [30, 10, 10], [15, 5, 5]]


async def test_a_slow_network_makes_the_anchor_grow_until_it_is_cheap(sim, tmp_path):
    sim.link(0, 1, latency=0.2)
    sim.link(1, 0, latency=0.2)
    options = {"policy": Cadence(1), "metrics_path": tmp_path / "m"}
    succeeded(await sim.run(2, lambda: walk([1, 1], 400, **options)))
    *rounds, _ = read_metrics(tmp_path / "m", "average")
    assert [each["anchor"] for each in rounds[:5]] == [1, 2, 4, 8, 16]
    seconds = rounds[-1]["time"] - rounds[-2]["time"]
    assert 0.93 < rounds[-1]["shares"][0] / seconds < 0.97


async def test_the_divergence_is_the_farthest_ranks_share_of_the_average(sim, tmp_path):
    await sim.run(3, lambda: walk([1, 2, 9], 3, policy=Cadence(), metrics_path=tmp_path / "m"))
    assert read_metrics(tmp_path / "m", "average")[0]["divergence"] == pytest.approx((9 - 4) / 4)
