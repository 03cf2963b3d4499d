import re

import numpy as np
from PIL import Image

from support import ROOT, finish


def test_digits_are_learnt_and_four_ranks_match_one_process(processes):
    script = ROOT / "examples" / "digits.py"
    job = processes.command("run", "-n4", script, "--save", "four.npy")
    alone = finish(processes.start(script, "--save", "one.npy"))
    assert (job.returncode, alone.returncode) == (0, 0), job.stderr + alone.stderr
    assert float(re.search(r"held-out digits: ([\d.]+)%", job.stdout)[1]) >= 95
    assert "[0] epoch 30/30" in job.stderr
    four, one = (np.load(processes.folder / name) for name in ("four.npy", "one.npy"))
    np.testing.assert_allclose(four, one, rtol=0, atol=1e-10)


def test_digits_are_learnt_from_a_twentieth_of_each_gradient(processes):
    def accuracy_and_bytes(*options):
        output = processes.command("run", "-n4", ROOT / "examples" / "digits.py", *options).stdout
        accuracy, sent = re.search(r"(?s)digits: ([\d.]+)%.* sent ([\d,]+)", output).groups()
        return float(accuracy), int(sent.replace(",", ""))

    accuracy, sent = accuracy_and_bytes("--top-k", "0.05")
    assert accuracy >= 95
    assert sent < accuracy_and_bytes()[1] / 8


def test_heat_on_three_ranks_equals_heat_on_one(processes):
    script = ROOT / "examples" / "heat.py"
    three, one = (processes.command("run", f"-n{n}", script, f"{n}.png") for n in (3, 1))
    assert three.stdout.split()[-1] == one.stdout.split()[-1]
    assert 0.1 < float(one.stdout.split()[-1]) < 0.9
    with Image.open(processes.folder / "3.png") as a, Image.open(processes.folder / "1.png") as b:
        assert (a.size, a.tobytes()) == ((240, 240), b.tobytes())


def test_the_service_survives_a_hang_and_a_death(processes):
    job = processes.command("run", "-n4", "--min=3", ROOT / "examples" / "service.py")
    assert job.returncode == 0, job.stderr
    for text in ("rank 1 took too long", "rank 2 has died", "17984 primes below 200000"):
        assert text in job.stdout
