"""Every test with processes relies on a fork being as good as a new interpreter."""

import os
import signal
import subprocess
import sys

import numpy as np
import pytest

from support.processes import finish, is_running

LOOK_AROUND = """
import atexit, os, signal, sys, threading
print(__name__, __file__, sys.argv, sys.path, os.getcwd(), os.getppid(), os.getpgid(0), input())
print(sorted(os.environ.items()), os.listdir("/proc/self/fd"), threading.active_count())
print([signal.getsignal(n) for n in (2, 13, 15)], signal.pthread_sigmask(signal.SIG_BLOCK, []))
print([(each.line_buffering, each.write_through) for each in (sys.stdout, sys.stderr)])
unclosed = open(os.dup(1), "w")
unclosed.write("flushed at the exit")
atexit.register(print, "atexit")
def fail():
    raise KeyError("the end")
fail()
"""


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        (["program.py", "-x"], 1),
        (["-u", "-m", "program", "-x"], 1),
        (["-c", "import sys; print(sys.argv, sys.path); sys.exit(7)", "-x"], 7),
        (["-c", "raise KeyboardInterrupt"], -signal.SIGINT),
    ],
)
def test_a_fork_sees_and_ends_as_a_new_interpreter_does(processes, arguments, code):
    (processes.folder / "program.py").write_text(LOOK_AROUND)

    def run(fresh):
        options = {"env": {"PYTHONUNBUFFERED": ""}, "stdin": subprocess.PIPE}
        process = processes.start(*arguments, fresh=fresh, **options)
        return *process.communicate("typed\n"), process.returncode

    forked = run(fresh=False)
    assert forked == run(fresh=True)
    assert forked[-1] == code


@pytest.mark.parametrize(
    "launcher",
    [
        "nexus_trio run -n2 --no-prefix",
        "torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node=2",
    ],
)
def test_a_launchers_ranks_are_forks_and_its_children_with_seeds_of_their_own(processes, launcher):
    def main():
        import random

        assert "nexus_elastic" in sys.modules
        os.write(1, f"{os.getppid()} {random.random()} {np.random.random()}\n".encode())

    job = processes.start("-m", *launcher.split(), processes.script(main))
    parents, *draws = zip(*map(str.split, finish(job).stdout.splitlines()), strict=True)
    assert parents == (str(job.pid),) * 2
    assert [len(set(each)) for each in draws] == [2, 2]


def test_what_a_process_leaves_behind_is_ended_with_the_test(processes):
    code = "import subprocess; print(subprocess.Popen(['sleep', '600']).pid, flush=True)"
    process = processes.start("-c", code)
    orphan = int(process.stdout.readline())
    assert process.wait() == 0 and is_running(orphan)
    processes.close()
    assert not os.path.exists(f"/proc/{orphan}")
