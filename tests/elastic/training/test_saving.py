"""Work is saved, or the job fails."""

import errno
import fcntl
import os
import subprocess
import sys
import threading

import numpy as np
import pytest
import safetensors.numpy
import trio

from nexus_elastic.training import Async, Cadence, Sync, TrainingError, load_weights, open_worker
from nexus_trio import ConfigError
from nexus_trio.testing import Crashed
from support.models import (
    SGD,
    Model,
    assert_close,
    failed,
    fit_points,
    linear,
    plain_loop,
    points,
    read_metrics,
    saved_samples,
    simulate,
    stop_at,
    succeeded,
)


def refuse(code):
    def call(*args, **keywords):
        raise OSError(code, os.strerror(code))

    return call


async def test_if_the_last_checkpoint_cannot_be_written_finish_raises_on_all(
    sim, tmp_path, monkeypatch
):
    monkeypatch.setattr(safetensors.numpy, "save_file", refuse(errno.ENOSPC))
    results = await sim.run(3, lambda: fit_points(save_path=tmp_path), hosts=[*"aaa"])
    failed(results, TrainingError, "the run is not saved: .*24.safetensors .* No space left")


async def test_an_earlier_failure_is_made_good_by_the_next_checkpoint(
    tmp_path, monkeypatch, caplog
):
    def after(worker, _):
        if worker.steps == 4:
            monkeypatch.undo()

    monkeypatch.setattr(safetensors.numpy, "save_file", refuse(errno.EIO))
    await simulate(
        1, lambda: fit_points(batch_size=6, save_path=tmp_path, save_every=2, after=after)
    )
    assert saved_samples(tmp_path) == [24] and "12.safetensors cannot be written" in caplog.text


async def test_an_exception_that_cannot_save_says_so_and_stays_itself(tmp_path, monkeypatch):
    monkeypatch.setattr(safetensors.numpy, "save_file", refuse(errno.EIO))
    with pytest.raises(ZeroDivisionError, match="the run is not saved"):
        await fit_points(batch_size=2, save_path=tmp_path, after=lambda *_: 1 / 0)


async def test_a_mount_without_chmod_utime_fsync_or_locks_will_do(tmp_path, monkeypatch):
    for name in ("chmod", "fchmod", "utime", "link"):
        monkeypatch.setattr(os, name, refuse(errno.EPERM))
    monkeypatch.setattr(os, "fsync", refuse(errno.EINVAL))
    monkeypatch.setattr(fcntl, "flock", refuse(errno.ENOLCK))
    await fit_points(batch_size=6, save_path=tmp_path, after=stop_at(2))
    assert_close((await fit_points(batch_size=6, save_path=tmp_path)).params, plain_loop(24, 6, 1))
    assert sorted(os.listdir(tmp_path))[:-2] == [".lock"]


async def test_a_file_that_does_not_read_back_replaces_and_removes_nothing(tmp_path, monkeypatch):
    def save_badly(arrays, path, metadata):
        save(arrays, path, metadata)
        path.write_bytes(path.read_bytes()[:-1] + b"x")

    save, options = safetensors.numpy.save_file, {"batch_size": 6, "save_path": tmp_path, "keep": 1}
    await fit_points(after=stop_at(1), **options)
    before = {each: each.read_bytes() for each in tmp_path.iterdir()}
    monkeypatch.setattr(safetensors.numpy, "save_file", save_badly)
    with pytest.raises(TrainingError, match="does not read back as it was written"):
        await fit_points(save_every=1, **options)
    assert {each: each.read_bytes() for each in tmp_path.iterdir()} == before


def test_a_second_run_is_refused_while_any_rank_of_the_first_lives(processes, free_address):
    async def hold():
        from support.models import fit_points

        def wait(worker, _):
            print("training", flush=True)
            sys.stdin.read()

        await fit_points(batch_size=2, save_path="saved", after=wait)

    async def intrude():
        from support.models import fit_points

        await fit_points(save_path="saved")

    settings = {"NEXUS_TRIO_RENDEZVOUS": free_address, "NEXUS_TRIO_SIZE": "2"}
    script = processes.script(hold)
    holders = [
        processes.start(script, env=settings | {"NEXUS_TRIO_RANK": rank}, stdin=subprocess.PIPE)
        for rank in "01"
    ]
    for holder in holders:
        assert holder.stdout.readline() == "training\n"
    for holder in holders:
        assert "ConfigError: another run is using" in processes.job(2, intrude).stderr
        holder.kill()
        holder.wait()
    processes.check(2, intrude)


async def test_where_there_are_no_locks_the_one_that_is_overtaken_fails(tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", refuse(errno.ENOLCK))
    async with open_worker(model := linear(), SGD(model), points(24), save_path=tmp_path) as worker:
        other = await fit_points(save_path=tmp_path)
        with pytest.raises(TrainingError, match="another run is using this folder"):
            await worker.finish()
    load_weights(model, tmp_path)
    assert_close(model.params, other.params, atol=0)


async def test_a_rank_saves_though_the_first_of_its_host_has_no_folder(sim, tmp_path):
    each = iter([None, tmp_path / "a", tmp_path / "b"])
    succeeded(await sim.run(3, lambda: fit_points(epochs=2, save_path=next(each)), hosts=[*"aaa"]))
    assert saved_samples(tmp_path / "a") == saved_samples(tmp_path / "b") == [24, 48]


@pytest.mark.parametrize(
    ("keep", "expected"), [(1, [24]), (3, [12, 18, 24]), (None, [6, 12, 18, 24])]
)
async def test_keep_says_how_many_stay(tmp_path, keep, expected):
    await fit_points(batch_size=6, save_path=tmp_path, save_every=1, keep=keep)
    assert saved_samples(tmp_path) == expected


async def test_the_clock_saves_too(sim, tmp_path):
    options = {"batch_size": 1, "pause": lambda _: 100, "save_path": tmp_path, "keep": None}
    succeeded(await sim.run(2, lambda: fit_points(40, **options)))
    assert saved_samples(tmp_path) == [18, 36, 40]


@pytest.mark.parametrize("policy", [Sync(), Cadence(50), Async(anchor=50)], ids=repr)
async def test_and_any_rank_may_ask(sim, tmp_path, policy):
    def pause(worker):
        if worker.comm.rank == 1 and 2 < sim.now < 3:
            worker.request_save()
        return 1

    options = {"batch_size": 1, "policy": policy, "pause": pause, "save_path": tmp_path}
    succeeded(await sim.run(2, lambda: fit_points(**options)))
    assert saved_samples(tmp_path) in ([5, 24], [6, 24])  # Rank 0 may hear of it a step later.


async def test_training_goes_on_during_a_write_and_does_not_change_it(tmp_path, monkeypatch):
    save, has_gone_on = safetensors.numpy.save_file, threading.Event()

    def save_late(*args):
        assert has_gone_on.wait(100)
        save(*args)

    monkeypatch.setattr(safetensors.numpy, "save_file", save_late)
    options = {"batch_size": 6, "epochs": 2, "save_path": tmp_path, "metrics_path": tmp_path / "m"}
    await fit_points(after=lambda worker, _: worker.steps == 7 and has_gone_on.set(), **options)
    load_weights(model := linear(), tmp_path / "checkpoint-000000000024.safetensors")
    assert_close(model.params, plain_loop(24, 6, 1), atol=0)
    first, _ = read_metrics(tmp_path / "m", "checkpoint")
    assert first["held_up"] > 0 and first["writing"] > 0


async def test_load_weights_takes_the_newest_good_file_and_names_what_is_wrong(tmp_path):
    await fit_points(batch_size=6, epochs=2, save_path=tmp_path)
    (newest := tmp_path / "checkpoint-000000000048.safetensors").write_text("junk")
    load_weights(model := linear(), str(tmp_path))
    assert_close(model.params, plain_loop(24, 6, 1), atol=0)
    (tmp_path / "empty").mkdir()
    for other, path, options, words in [
        (model, newest, {}, "48.safetensors is damaged"),
        (model, tmp_path / "nowhere", {}, "there is no file or folder"),
        (model, tmp_path / "empty", {}, "has no good checkpoint"),
        (model, tmp_path, {"best": True}, "has had no validation"),
        (model, tmp_path, {"state": "ema"}, "has no state 'ema'"),
        (Model(weight=np.zeros(4), bias=0.0), tmp_path, {}, r"weight is \(4,\) here, but \(3,\)"),
    ]:
        with pytest.raises(ConfigError, match=words):
            load_weights(other, path, **options)


async def test_a_run_fails_if_the_only_rank_with_a_folder_has_died(sim, tmp_path):
    def main():
        return fit_points(batch_size=2, pause=die_if_saving(path := next(paths)), save_path=path)

    def die_if_saving(path):
        return lambda worker: (path and worker.steps == 2 and sim.crash(worker.comm.rank)) or 1

    paths = iter([tmp_path, None, None])
    results = [each for each in await sim.run(3, main) if not isinstance(each, Crashed)]
    failed(results, TrainingError, "no rank with a save_path is left")


async def test_an_evaluate_that_fails_with_other_weights_in_place_saves_the_runs_own(tmp_path):
    def evaluate(model):
        model.params["weight"] += 99
        raise MemoryError

    with pytest.raises(MemoryError):
        await fit_points(batch_size=6, evaluate=evaluate, save_path=tmp_path)
    load_weights(model := linear(), tmp_path)
    assert_close(model.params, plain_loop(24, 6, 1))


async def test_a_request_that_comes_as_the_ranks_leave_is_no_error(sim, tmp_path):
    async def main():
        async with open_worker(m := linear(), SGD(m), points(4), save_path=tmp_path) as worker:
            await worker.finish()
        worker.request_save()
        await trio.sleep(1)

    assert await sim.run(2, main) == [None, None]
