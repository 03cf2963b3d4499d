import json
import os
import random
import signal
import subprocess
from collections import Counter, OrderedDict, deque, namedtuple

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
import trio
from hypothesis import given
from hypothesis import strategies as st

from nexus_elastic.training import Async, Cadence, Sync, open_worker
from nexus_elastic.training._checkpoints import file_format
from nexus_elastic.training._chores.saving import Saver
from nexus_trio import ConfigError, QuorumLost
from nexus_trio.testing import Crashed, open_simulation
from support import wait_until
from support.lazy import torch
from support.models import (
    SGD,
    Model,
    assert_close,
    fit,
    fit_points,
    linear,
    plain_loop,
    points,
    saved_samples,
    squared_error,
    stop_at,
    succeeded,
)
from support.processes import finish

Pair = namedtuple("Pair", "x y")
STAMP = file_format.Stamp("session", (0,))


async def run(folder, ranks=1, plan=lambda sim: None, hosts=None, **options):
    options = {"batch_size": 2, "epochs": 2, "policy": Sync(6), "save_path": folder} | options
    async with open_simulation() as sim:
        plan(sim)
        return await sim.run(ranks, lambda: fit_points(**options), hosts=hosts)


async def test_a_run_resumes_in_mid_epoch_on_any_number_of_ranks(tmp_path):
    for ranks, step in ((3, 1), (1, 3), (4, 6)):
        states = succeeded(await run(tmp_path, ranks, after=stop_at(step)))
        assert (states[0].samples, saved_samples(tmp_path)[-1]) == (6 * step, 6 * step)
    for _ in range(2):  # The second time there is nothing left to do.
        for state in succeeded(await run(tmp_path, 2)):
            assert_close(state.params, plain_loop(24, 6, 2))
    assert saved_samples(tmp_path) == [36, 48]
    assert_close(succeeded(await run(tmp_path, 2, epochs=3))[0].params, plain_loop(24, 6, 3))


@pytest.mark.parametrize(("every", "expected"), [(None, [24, 48]), (3, [18, 36, 48])])
async def test_one_rank_of_each_host_writes_at_the_intervals(
    tmp_path, monkeypatch, every, expected
):
    saves = []
    monkeypatch.setattr(
        "nexus_elastic.training._checkpoints.folder.Folder.save",
        lambda self, stamp, state, **_: saves.append(state["samples"]),
    )
    succeeded(await run(tmp_path, 5, hosts=[*"aabbb"], save_every=every))
    assert saves == sorted(expected * 2)


@pytest.mark.sim_seeds(3)
@pytest.mark.parametrize("after", [None, stop_at(2)], ids=["end", "stop"])
async def test_the_last_checkpoint_outlives_its_writer_and_precedes_finish(
    sim, tmp_path, monkeypatch, after
):
    writers, begin_write = [], Saver._begin_write

    async def begin_slowly(saver, **options):
        writers.append(None)
        if len(writers) == 1:
            sim.crash(0)
        await trio.sleep(1)
        await begin_write(saver, **options)

    async def main():
        model = linear()
        options = {"batch_size": 2, "save_path": tmp_path}
        async with open_worker(model, SGD(model), points(24), **options) as worker:
            while await worker.next_plan():
                while batch := await worker.next_batch():
                    outcome = await worker.step(squared_error(model, batch.data))
                    if after:
                        after(worker, outcome)
            return [(await worker.finish()).samples] == saved_samples(tmp_path)

    monkeypatch.setattr(Saver, "_begin_write", begin_slowly)
    crashed, *saved = await sim.run(3, main, hosts=[*"aaa"])
    assert isinstance(crashed, Crashed) and (saved, len(writers)) == ([True, True], 2)


async def test_the_newest_checkpoint_of_any_rank_is_used(tmp_path):
    folders = [tmp_path / name for name in ("none", "new", "old")]
    await run(folders[1], after=stop_at(5))
    await run(folders[2], after=stop_at(2))
    each, steps = iter(folders), []
    options = {
        "batch_size": 2,
        "epochs": 2,
        "policy": Sync(6),
        "after": lambda w, _: steps.append(w.steps),
    }
    async with open_simulation() as sim:
        states = await sim.run(3, lambda: fit_points(save_path=next(each), **options))
    assert sorted(set(steps)) == [6, 7, 8]
    assert_close(succeeded(states)[0].params, plain_loop(24, 6, 2))


@pytest.mark.parametrize(
    ("options", "words"),
    [({"seed": 1}, "seed is 1 here, but 0"), ({"size": 25}, "dataset size is 25 here, but 24"),
     ({"augment": 2}, "augment is 2 here, but 1")],
)  # fmt: skip
async def test_a_changed_order_of_samples_is_refused(tmp_path, options, words):
    await run(tmp_path, after=stop_at(2))
    for result in await run(tmp_path, 2, **options):
        assert isinstance(result, ConfigError)
        assert f"{words} in {tmp_path}/checkpoint-000000000012.safetensors" in str(result)
    assert saved_samples(tmp_path) == [12]


async def test_another_model_is_refused(tmp_path):
    await run(tmp_path, after=stop_at(2))
    model = Model(weight=np.zeros(4), bias=0.0)
    with pytest.raises(ConfigError, match=r"shape of weight is \(4,\) here, but \(3,\)"):
        await fit(model, SGD(model), points(24), None, save_path=tmp_path)


DAMAGE = {
    "empty": lambda data: b"",
    "cut short": lambda data: data[:-1],
    "a bit of a weight": lambda data: data[:-1] + bytes([data[-1] ^ 1]),
    "a digit of the position": lambda data: data.replace(b"[[18, 24]]", b"[[12, 24]]"),
    "a stranger's file": lambda data: safetensors.numpy.save({"x": np.ones(1)}),
}


@pytest.mark.parametrize("damage", DAMAGE)
async def test_a_damaged_checkpoint_is_refused_by_name_and_the_one_before_is_used(
    tmp_path, damage, caplog
):
    await run(tmp_path, save_every=1, after=stop_at(3))
    older, newest = sorted(tmp_path.glob("checkpoint-*"))
    newest.write_bytes(DAMAGE[damage](newest.read_bytes()))
    (state, _) = succeeded(await run(tmp_path, 2, after=stop_at(4)))
    assert f"{newest} is damaged" in caplog.text and f"resumes from {older}" in caplog.text
    assert_close(state.params, plain_loop(24, 6, 1))
    assert saved_samples(tmp_path) == [12, 24]  # The spare is the good one.


async def test_with_no_good_checkpoint_a_run_does_not_start_afresh_in_silence(tmp_path):
    (path := tmp_path / "checkpoint-000000000012.safetensors").write_text("junk")
    for result in await run(tmp_path, 2):
        assert isinstance(result, ConfigError) and f"{path} is damaged" in str(result)


async def test_a_later_format_is_refused_and_left_alone(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(file_format, "FORMAT", 3)
        await run(tmp_path, after=stop_at(2))
    (result,) = await run(tmp_path)
    assert isinstance(result, ConfigError) and "has the format 3" in str(result)


@given(st.data())
def test_a_file_with_any_byte_changed_is_damaged_or_reads_the_same(tmp_path_factory, data):
    path = tmp_path_factory.getbasetemp() / "changed"
    file_format.write(path, state := {"a": [1, (2.5, None)], "b": np.int8(3)}, STAMP)
    content = bytearray(path.read_bytes())
    content[data.draw(st.integers(0, len(content) - 1))] ^= data.draw(st.integers(1, 255))
    path.write_bytes(content)
    try:
        read = file_format.read(path).state
    except file_format.Damaged:
        return
    assert read == state  # The byte was padding.


def test_every_kind_of_value_comes_back_as_it_was(tmp_path):
    tied = np.arange(6.0).reshape(2, 3)
    state = {
        "plain": [None, True, 2**70, -float("inf"), "é", b"\0", 1j, (1, [2]), {3: 4, (5,): 6}],
        "arrays": [tied, tied, tied.T, tied.astype(">i4"), tied * 1j, np.ones((0, 2)), np.array(1)],
        "odd": [np.float16(2), np.ones(2, bool), np.ones(2, ml_dtypes.bfloat16), np.complex64(1j)],
        "containers": [{1}, Counter(a=2), OrderedDict(b=1), deque([1], 3), Pair(1, 2), range(3)],
        "a/b": np.ones(1),
        "a": {"b": np.zeros(1)},
    }
    tensors = [torch.ones((), dtype=torch.bfloat16), torch.ones(2, dtype=torch.complex64)]
    file_format.write(tmp_path / "file", [state, tensors], STAMP)
    read, read_tensors = file_format.read(tmp_path / "file").state
    np.testing.assert_equal(read, state)
    assert all(repr(read[key]) == repr(state[key]) for key in ("plain", "odd", "containers"))
    torch.testing.assert_close(read_tensors, tensors)


@pytest.mark.parametrize("policy", [Sync(6), Cadence(1), Async(anchor=1)], ids=repr)
async def test_ranks_that_lose_their_quorum_save_the_last_average(tmp_path, policy):
    def plan(sim):
        sim.crash(0, silent=True, at=4.5)

    options = {"policy": policy, "pause": lambda _: 1, "size": 60}
    _, survivor = await run(tmp_path, 2, plan, **options)
    assert isinstance(survivor, QuorumLost)
    assert 0 < saved_samples(tmp_path)[0] <= 16
    assert succeeded(await run(tmp_path, **options))[0].samples == 120


# Real processes


async def saving_job(folder, epochs, save_every=1):
    """Its ballast makes writing take most of the time."""
    import json

    import numpy as np

    from nexus_elastic.training import Sync
    from support.models import SGD, fit, linear, points, squared_error

    model = linear()
    model.buffers["ballast"] = np.zeros(2**20, np.int32)
    state = await fit(
        *(model, SGD(model, momentum=0.9), points(60), squared_error),
        batch_size=2,
        epochs=epochs,
        policy=Sync(6),
        save_path=folder,
        save_every=save_every,
        after=lambda worker, _: print("step", worker.steps, flush=True),
    )
    params = {name: each.tolist() for name, each in state.params.items()}
    print("end", json.dumps([state.complete, state.samples, params]))


def ends(output):
    return [json.loads(line.partition("end ")[2]) for line in output.splitlines() if "end " in line]


def read_steps(process, count):
    for _ in range(count):
        assert "step" in process.stdout.readline(), process.stderr.read()


def test_a_job_killed_at_random_moments_ends_where_an_unbroken_one_does(processes, free_address):
    folder, dice, torn = processes.folder / "saved", random.Random(0), 0
    script = processes.script(saving_job, str(folder), 30)
    for attempt in range(6):
        size = 1 + attempt % 3
        settings = {"NEXUS_TRIO_RENDEZVOUS": free_address, "NEXUS_TRIO_SIZE": str(size)}
        ranks = [
            processes.start(script, env=settings | {"NEXUS_TRIO_RANK": str(rank)})
            for rank in range(size)
        ]
        read_steps(ranks[0], dice.randint(3, 9))
        while attempt % 2 and not is_frozen_in_a_write(ranks[0], folder):
            ranks[0].send_signal(signal.SIGCONT)
            wait_until(lambda: any(folder.glob(".partial-*")), 60)
        for process in reversed(ranks):
            process.kill()
        assert not any("damaged" in finish(process).stderr for process in ranks)
        torn += any(folder.glob(".partial-*"))
    assert torn >= 3 and 0 < saved_samples(folder)[-1] < 1800

    job = processes.check(2, saving_job, str(folder), 30, 100)
    for complete, samples, params in ends(job.stdout):
        assert (complete, samples) == (True, 1800)
        assert_close(params, plain_loop(60, 6, 30), atol=1e-10)
    assert len(ends(job.stdout)) == 2
    assert sorted(os.listdir(folder))[:-2] == [".lock"]


def is_frozen_in_a_write(process, folder):
    process.send_signal(signal.SIGSTOP)
    os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
    return any(folder.glob(".partial-*"))


def test_a_full_disk_keeps_the_last_good_checkpoint(processes):
    """The job has a file system of its own, with room for one checkpoint and a half."""
    folder = processes.folder / "small"
    folder.mkdir()
    commands = f'mount -t tmpfs -o size=6m none {folder} && "$@"; code=$?; cp -r {folder} kept'
    commands += "; exit $code"
    under = ["unshare", "--map-root-user", "--mount", "sh", "-c", commands, "sh"]
    if subprocess.run([*under[:3], "true"], capture_output=True).returncode:
        (pytest.fail if os.environ.get("REQUIRE_HOSTS") else pytest.skip)("no mount namespaces")
    job = finish(processes.start(processes.script(saving_job, str(folder), 1), under=under))
    assert job.returncode == 1 and "step 10\n" in job.stdout and not ends(job.stdout)
    assert "checkpoint-000000000012.safetensors cannot be written" in job.stderr
    assert "TrainingError: the run is not saved" in job.stderr
    kept = processes.folder / "kept"
    assert sorted(os.listdir(kept)) == [".lock", "checkpoint-000000000006.safetensors"]
    again = finish(processes.start(processes.script(saving_job, str(kept), 1)))
    assert "step 1\n" in again.stdout and "step 0\n" not in again.stdout
    assert_close(ends(again.stdout)[0][2], plain_loop(60, 6, 1))


async def test_what_cannot_be_saved_is_refused_by_name_before_any_work(tmp_path):
    model, state = linear(), {"wide": np.ones(1, np.longdouble)}
    with pytest.raises(TypeError, match=r"a checkpoint cannot hold state/wide"):
        await fit(model, SGD(model), points(4), pytest.fail, save_path=tmp_path, state=state)
