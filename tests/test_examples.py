import json
import os
import re
import signal
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from support import ROOT, wait_until
from support.hosts import succeed
from support.processes import PYTHONPATH, finish, make


def test_the_demo_loses_a_rank_and_no_sample_and_needs_no_torch(processes):
    (processes.folder / "torch.py").write_text("raise SystemExit('torch is imported')")
    env = {"PYTHONPATH": f"{processes.folder}:{PYTHONPATH}"}
    job = make("demo", f"DEMO_ARGS=--save={processes.folder}/four", env=env)
    alone = finish(processes.start(ROOT / "examples" / "digits.py", "--save=one"))
    assert alone.returncode == 0, alone.stderr
    assert "SIGKILL" in job.stderr
    accuracies = re.findall(r"exactly 30 times; .* ([\d.]+)%", job.stdout)
    assert len(accuracies) == 3 and float(accuracies[0]) >= 95
    with (
        np.load(processes.folder / "four.npz") as four,
        np.load(processes.folder / "one.npz") as one,
    ):
        for name in one:
            np.testing.assert_allclose(four[name], one[name], rtol=0, atol=1e-10)


@pytest.mark.exhaustive
def test_a_language_model_learns_through_a_preemption_and_stops_early(processes):
    script = ROOT / "examples" / "language_model.py"
    assert processes.command("run", "-n2", script, "--preempt=60").returncode == 143
    job = processes.command("run", "-n3", script)
    assert job.returncode == 0 and "2880 samples, epoch 0, step 60 of 2000" in job.stderr
    assert "step 50:" not in job.stdout and "step 75:" in job.stdout
    assert float(re.search(r"stopped early .* held-out loss of ([\d.]+)", job.stdout)[1]) < 2.3


@pytest.mark.download
@pytest.mark.timeout(600)
def test_a_pretrained_model_is_fine_tuned_although_a_rank_is_killed(processes):
    job = processes.command("run", "-n3", "--min=2", ROOT / "examples" / "finetune.py", "--kill")
    assert job.returncode == 0, job.stderr
    assert "step 2/12: 3 ranks, lr 2.0e-04" in job.stdout and "step 12/12: 2 ranks" in job.stdout
    accuracies = re.findall(r"192 samples; .* (\d+)%", job.stdout)
    assert len(accuracies) == 2 and int(accuracies[0]) >= 90


@pytest.mark.exhaustive
def test_four_ranks_match_one_process_and_a_twentieth_of_each_gradient_will_do(processes):
    script = ROOT / "examples" / "gradients.py"

    def accuracy_and_bytes(*options):
        job = processes.command("run", "-n4", script, *options)
        assert job.returncode == 0 and "[0] epoch 30/30" in job.stderr, job.stderr
        accuracy, sent = re.search(r"(?s)digits: ([\d.]+)%.* sent ([\d,]+)", job.stdout).groups()
        return float(accuracy), int(sent.replace(",", ""))

    accuracy, sent = accuracy_and_bytes("--save", "four.npy")
    assert accuracy >= 95
    alone = finish(processes.start(script, "--save", "one.npy"))
    assert alone.returncode == 0, alone.stderr
    four, one = (np.load(processes.folder / name) for name in ("four.npy", "one.npy"))
    np.testing.assert_allclose(four, one, rtol=0, atol=1e-10)

    accuracy, compressed = accuracy_and_bytes("--top-k", "0.05")
    assert accuracy >= 95
    assert compressed < sent / 7  # An all-reduce sends 1.5 times its array, and this 3 payloads.


def test_heat_on_three_ranks_equals_heat_on_one(processes):
    script = ROOT / "examples" / "heat.py"
    three, one = (processes.command("run", f"-n{n}", script, f"{n}.png") for n in (3, 1))
    assert three.stdout.split()[-1] == one.stdout.split()[-1]
    assert 0.1 < float(one.stdout.split()[-1]) < 0.9
    with Image.open(processes.folder / "3.png") as a, Image.open(processes.folder / "1.png") as b:
        assert (a.size, a.tobytes()) == ((240, 240), b.tobytes())


def test_no_request_fails_while_the_services_workers_are_killed_added_and_drained(
    operator, free_address
):
    def launch(*options):
        return operator.start("run", *options, ROOT / "examples/service.py", "--bind=127.0.0.1:0")

    def ask_without_pause():
        while not is_over.is_set():
            with opener.open(f"{url}/primes/30000", timeout=120) as response:
                answers.append(json.load(response))

    def wait_for_work_by(pids):
        start = len(answers)

        def has_come():
            assert not any(each.done() and each.result() for each in clients)
            return set(pids) <= {pid for each in answers[start:] for pid in each["workers"]}

        wait_until(has_come, 120)

    def members(count):
        status = operator.status_when(lambda status: len(status["ranks"]) == count)
        wait_for_work_by(pids := [each["pid"] for each in status["ranks"]])
        return pids

    job = launch("-n4", "--min=1", "--rendezvous", free_address)
    url = re.search(r"http://[\d.:]+", job.stdout.readline())[0]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    answers, is_over = [], threading.Event()
    with ThreadPoolExecutor(6) as threads:
        clients = [threads.submit(ask_without_pause) for _ in range(6)]
        try:
            os.kill(members(4)[1], signal.SIGKILL)
            members(3)
            guests = launch("--join", free_address, "-n2", "--min=1")
            pids = members(5)
            os.kill(pids[1], signal.SIGTERM)
            os.kill(pids[4], signal.SIGKILL)
            members(3)
            assert "has left, and 2 go on" in operator.say("drain", 1)
            members(2)
            assert re.search(r"Pool: \d+ queued, \d of 2 slots busy", operator.say("status"))
        finally:
            is_over.set()
    assert [each.result() for each in clients] == [None] * 6
    assert {each["primes"] for each in answers} == {3245}
    operator.say("stop")
    succeed([job, guests])


def test_the_particles_end_alike_on_any_number_of_ranks(processes):
    script = ROOT / "examples" / "particles.py"
    outputs = succeed(
        [processes.start("-m", "nexus_trio", "run", n, script) for n in ("-n1", "-n3")]
    )
    one, three = (re.search(r"20000 particles, checksum .*", each)[0] for each in outputs)
    assert one == three and "Fastest(speed=" in one
    assert min(map(int, re.findall(r"holds (\d+)", outputs[1]))) > 5000


@pytest.mark.exhaustive
def test_k_means_takes_the_same_path_while_ranks_die_leave_and_join(processes, free_address):
    from sklearn.cluster import KMeans  # Not at the top, since every worker would import it.
    from sklearn.datasets import load_digits

    script, output = ROOT / "examples" / "kmeans.py", []

    def start(**settings):
        env = {f"NEXUS_TRIO_{name.upper()}": str(value) for name, value in settings.items()}
        return processes.start("-u", script, "--iterations=100000", "--pause=0.2", env=env)

    def read_until(process, text):
        for line in process.stdout:
            output.append(line)
            if text in line:
                return line
        raise AssertionError(process.stderr.read())

    def moves(text):
        return {int(n): float(x) for n, x in re.findall(r"iteration (\d+): .* by ([\d.]+)", text)}

    victim, leaver = (start(rendezvous=free_address, rank=rank, size=2) for rank in range(2))
    address = read_until(leaver, "takes joiners").split()[-1]
    read_until(victim, "iteration 2:")
    victim.kill()
    read_until(leaver, "rank 0 of 1 has loaded 1797 digits")
    joiner = start(rendezvous=address)
    read_until(joiner, "rank 1 of 2 has loaded 898 digits")
    for process in (leaver, joiner):
        read_until(process, "iteration")
        process.terminate()
        read_until(process, "left after iteration")
        assert finish(process).returncode == 0

    alone, disturbed = (
        moves(finish(processes.start(script, "--save=x.npy")).stdout),
        moves("".join(output)),
    )
    assert len(disturbed) >= 4
    assert disturbed == {number: alone.get(number, 0) for number in disturbed}
    digits = load_digits().data
    expected = KMeans(10, init=digits[:10], n_init=1, tol=0).fit(digits).cluster_centers_
    np.testing.assert_allclose(np.load(processes.folder / "x.npy"), expected, atol=1e-9)
