"""The scripts that users start from."""

import os
import signal

import psutil

from support import ROOT
from support.docs_code import write_files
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


def test_the_loop_in_the_docs_learns(processes):
    write_files("pytorch.md", processes.folder)
    job = processes.command("run", "-n3", "loop.py")
    assert (job.returncode, job.stderr) == (0, "")
    *_, epoch, size, loss = job.stdout.split()
    assert (epoch, size) == ("9", "3") and float(loss) < 0.01
