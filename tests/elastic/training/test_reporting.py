import json
import os
import pty

import numpy as np
import pytest

from nexus_elastic.training import Cadence
from support.models import fit_points, linear, points, squared_error, succeeded


def read_metrics(path):
    return [json.loads(line, parse_constant=pytest.fail) for line in path.read_text().splitlines()]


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
    assert (b"epoch 2/2 [####################] 100%" in text) == terminal
