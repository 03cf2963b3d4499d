import re

import numpy as np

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
