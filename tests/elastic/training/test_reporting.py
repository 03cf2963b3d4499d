import json
import os
import pty
import re

import numpy as np
import pytest

from nexus_elastic.training import Cadence, RankTimes, Sync, open_worker
from support.models import (
    SGD,
    Model,
    fit,
    fit_points,
    linear,
    order,
    points,
    read_metrics,
    squared_error,
    succeeded,
)


async def test_the_metrics_go_on_when_their_writer_dies(sim, tmp_path):
    sim.crash(0, at=1.5)
    options = {"batch_size": 4, "pause": lambda _: 1, "evaluate": lambda _: {"score": np.nan}}
    paths = {"metrics_path": tmp_path / "logs" / "m.jsonl", "save_path": tmp_path}
    succeeded((await sim.run(3, lambda: fit_points(28, **options, **paths)))[1:])
    start, first, change, *rest, evaluated, saved = read_metrics(paths["metrics_path"])
    assert (start["event"], start["size"], start["samples"]) == ("start", 3, 0)
    assert (change["size"], change["gone"], change["joined"]) == (2, ["sim0, pid 1000"], [])
    assert [each["shares"] for each in (first, *rest)] == [[4, 4, 4], [4, 4], [4, 4]]
    assert [each["samples"] for each in (first, *rest)] == [12, 20, 28]
    assert os.path.exists(saved["path"]) and evaluated["result"] == {"score": None}


async def test_the_loss_is_the_mean_over_all_ranks_samples(sim, tmp_path):
    await sim.run(3, lambda: fit_points(10, batch_size=4, metrics_path=tmp_path / "m"))
    whole = squared_error(linear(), [np.array(column) for column in zip(*points(10), strict=True)])
    assert read_metrics(tmp_path / "m")[1]["loss"] == pytest.approx(whole)


async def test_the_timeline_has_every_ranks_batches_and_acknowledgements(sim, tmp_path):
    path = tmp_path / "timeline.json"

    def after(worker, outcome):
        json.loads(path.read_text() or "[]")  # It is whole at any moment.
        if worker.comm.rank == 1 and 2 < sim.now < 3:
            worker.request_sync()

    options = {"batch_size": 1, "policy": Cadence(), "pause": lambda _: 1, "after": after}
    succeeded(await sim.run(3, lambda: fit_points(timeline_path=path, **options)))
    events = json.loads(path.read_text())
    tracks = {each["pid"]: each["args"]["name"] for each in events if each["ph"] == "M"}
    assert list(tracks.values()) == [f"sim{rank}, pid {1000 + rank}" for rank in range(3)]
    for track in tracks:
        own = [each for each in events if each["pid"] == track]
        assert [each["dur"] for each in own if each["name"] == "batch"] == [pytest.approx(1e6)] * 8
        (acknowledged,) = [each["ts"] for each in own if each["name"] == "sync acknowledged"]
        assert acknowledged == pytest.approx(3e6, rel=0.01)


async def test_a_file_that_is_no_timeline_is_left_alone(tmp_path, caplog):
    (path := tmp_path / "notes").write_text("mine")
    assert (await fit_points(batch_size=4, timeline_path=path)).complete
    assert path.read_text() == "mine" and caplog.text.count("cannot be written") == 1


@pytest.mark.parametrize("terminal", [False, True])
def test_the_bar_is_drawn_only_on_a_terminal(processes, terminal):
    async def main():
        from support.models import fit_points

        await fit_points(batch_size=4, epochs=2)

    ours, theirs = pty.openpty() if terminal else os.pipe()
    with open(ours, "rb", buffering=0) as screen, open(theirs, "wb", buffering=0) as stderr:
        assert processes.start_job(2, main, stderr=stderr).wait() == 0
        stderr.write(b"the end")
        text = b""
        while not text.endswith(b"the end"):
            text += screen.read(4096)
    plain = re.sub(r"\x1b\[[0-9;]*m", "", text.decode())
    assert (f"epoch 2/2 {'━' * 20} 100%" in plain) == terminal


async def test_an_update_has_the_groups_figures_and_each_ranks_times(sim, tmp_path):
    async def main():
        updates, outcomes = [], []

        def loss_fn(model, data):
            model.grads["w"][:] = [np.nan, 0] if data[0] == order(0, 0, 7)[3] else [3, 4]
            return data[0]

        options = {"batch_size": 1, "max_grad_norm": 1, "metrics_path": tmp_path / "m"}
        await fit(
            *(model := Model(w=[0.0, 0.0]), SGD(model), range(7), loss_fn),
            pause=lambda worker: 1 + 2 * worker.comm.rank,
            after=lambda worker, outcome: outcomes.append(outcome.update),
            on_update=lambda worker, update: updates.append(update),
            **options,
        )
        assert len(updates) == 3 and outcomes == updates[: len(outcomes)]
        return updates

    first, *others = succeeded(await sim.run(3, main))
    assert repr(others) == repr([first] * 2)  # Two of them have had no batch in the last.
    assert [(each.samples, each.lr, each.skipped) for each in first] == [
        (3, (0.1,), False),
        (6, (0.1,), True),
        (7, (0.1,), False),
    ]
    assert (first[0].loss, first[0].grad_norm) == (np.mean(order(0, 0, 7)[:3]), 5)
    times = [(each.samples, each.loading, each.computing, each.waiting) for each in first[1].ranks]
    np.testing.assert_allclose(times, [(1, 0, 1, 4), (1, 0, 3, 2), (1, 0, 5, 0)], atol=0.05)
    second = read_metrics(tmp_path / "m", "average")[1]
    assert (second["grad_norm"], second["skipped"], second["lr"]) == (None, True, [0.1])
    assert second["waiting"] == [each.waiting for each in first[1].ranks]


async def test_the_time_that_a_rank_waits_for_its_batch_is_its_loading(mock_clock):
    class Slow(list):
        def __getitem__(self, index):
            mock_clock.jump(7)
            return super().__getitem__(index)

    updates, options = [], {"batch_size": 2, "prefetch": 0}
    await fit_points(dataset=Slow(points(4)), on_update=lambda _, x: updates.append(x), **options)
    assert [each.ranks for each in updates] == [(RankTimes(2, 14, 0, 0),)] * 2


@pytest.mark.parametrize("policy", [Sync(), Cadence(2)], ids=repr)
async def test_the_programs_scalars_are_averaged_by_step_and_none_is_lost(sim, tmp_path, policy):
    async def main():
        options = {"batch_size": 1, "policy": policy, "metrics_path": tmp_path / "m"}
        options["on_update"] = lambda worker, update: worker.log(samples=update.samples)
        async with open_worker(model := Model(w=0.0), SGD(model), range(4), **options) as worker:
            await worker.next_plan()
            while await worker.next_batch():
                worker.log({"by/rank": np.float32(worker.comm.rank)})
                await worker.step(0)
            await worker.finish()
            worker.log(test=0.9)
            with pytest.raises(TypeError, match="note must be one number"):
                worker.log(note="text")

    succeeded(await sim.run(2, main))
    logs = [(each["step"], each["scalars"]) for each in read_metrics(tmp_path / "m", "log")]
    middle = [(1, {"samples": 2, "by/rank": 0.5})] * isinstance(policy, Sync)
    assert logs == [(0, {"by/rank": 0.5}), *middle, (2, {"samples": 4}), (2, {"test": 0.9})]
