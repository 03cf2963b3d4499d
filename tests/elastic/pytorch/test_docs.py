"""The scripts that users start from."""

import os
import shlex
import signal
import textwrap

import psutil

from support import ROOT
from support.docs_code import code_blocks, write_files
from support.processes import finish


def test_the_example_prints_after_the_change_and_a_death_what_it_did_before(processes):
    before = finish(processes.start(ROOT / "examples" / "pytorch_before.py"))
    run = ["-m", "nexus_trio", "run", "-n3", "--min=1", "--no-prefix"]
    job = processes.start(*run, ROOT / "examples" / "pytorch_after.py")
    lines = [job.stdout.readline()]
    ranks = psutil.Process(job.pid).children()
    os.kill(ranks[-1].pid, signal.SIGKILL)
    lines += job.stdout.readlines()
    assert job.wait() == 0 and "SIGKILL" in job.stderr.read()
    assert set(lines) == set(before.stdout.splitlines(True)) and len(set(lines)) == 10


SETUP = """
import sys, torch
torch.manual_seed(0)
rows = torch.randn(64, 8, dtype=torch.float64)
dataset = torch.utils.data.TensorDataset(rows, rows.sum(1, keepdim=True))
loader = torch.utils.data.DataLoader(dataset, batch_size={}, shuffle=True)
model, loss_fn = torch.nn.Linear(8, 1).double(), torch.nn.MSELoss()
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 7, 0.8)
"""


def test_the_change_in_the_readme_keeps_the_result(processes):
    (change,), (_, command) = (code_blocks("../README.md", each) for each in ("diff", "sh"))

    def write(dropped, batch_size):
        lines = [line[1:] for line in change.splitlines() if not line.startswith(dropped)]
        loop = textwrap.dedent("\n".join(lines))
        script = f"{SETUP.format(batch_size)}{loop}\nprint(f'{{model.weight.sum():.9f}}')"
        (path := processes.folder / "train.py").write_text(script)
        return path

    (weights,) = finish(processes.start(write("+", 16))).stdout.split()
    write("-", 4)
    job = processes.command(*shlex.split(command)[1:])
    assert (job.returncode, job.stdout.split()[1::2]) == (0, [weights] * 4)


def test_the_loop_in_the_docs_learns(processes):
    write_files("pytorch.md", processes.folder)
    job = processes.command("run", "-n3", "loop.py")
    assert (job.returncode, job.stderr) == (0, "")
    *_, epoch, size, loss = job.stdout.split()
    assert (epoch, size) == ("9", "3") and float(loss) < 0.01


def test_the_recipe_for_early_stopping_stops_for_good(processes):
    write_files("pytorch.md", processes.folder)
    first, again = (processes.command("run", "-n2", "--no-prefix", "best.py") for _ in range(2))
    assert (first.returncode, again.returncode) == (0, 0)
    assert first.stdout == again.stdout and 3 < int(first.stdout.split()[0]) < 50
