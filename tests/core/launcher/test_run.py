import os
import pty
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import trio

from nexus_collectives import all_reduce, barrier
from nexus_trio import open_world
from nexus_trio._launcher.exits import Exit, ExitLog
from support import MiB, until, wait_until
from support.processes import finish, is_running


def test_output_is_prefixed_and_never_mixed_within_a_line(processes):
    def main():
        rank = os.environ["NEXUS_TRIO_RANK"].encode()
        for index in range(200):
            descriptor = 1 + index % 2
            for _ in range(5):
                os.write(descriptor, rank * (20_000 if index % 50 == 0 else 7))
            os.write(descriptor, b"\n")
        os.write(1, rank)

    lines = processes.check(4, main, stderr=subprocess.STDOUT).stdout.split("\n")
    assert lines.pop() == ""
    assert len(lines) == 4 * 201
    for line in lines:
        assert re.fullmatch(r"\[(\d)\] \1+", line)
        assert len(line) - 4 in (1, 35, 100_000)


def test_a_progress_bar_is_redrawn_on_a_terminal_and_listed_elsewhere(processes):
    def main():
        os.write(1, b"\r1%\r\r2%\r3%\r\nend \xff\n")

    assert (
        processes.check(1, main, text=False).stdout == b"[0] 1%\n[0] 2%\n[0] 3%\r\n[0] end \xff\n"
    )
    screen, terminal = pty.openpty()
    with open(screen, "rb", buffering=0) as screen, open(terminal, "wb") as terminal:
        processes.check(1, main, stdout=terminal)
        assert screen.read(100).startswith(b"[0] 1%\r\x1b[K[0] 2%\r\x1b[K[0] 3%\r")


def test_arguments_and_input_reach_the_ranks(processes):
    (processes.folder / "echo.py").write_text("import sys; print(sys.argv[1:], sys.stdin.read())")
    for target in (["echo.py"], ["-m", "echo"]):
        arguments = ["-m", "nexus_trio", "run", "-n2", *target, "-n", "5", "--help"]
        job = processes.start(*arguments, stdin=subprocess.PIPE)
        assert sorted(job.communicate("typed")[0].splitlines()) == [
            "[0] ['-n', '5', '--help'] typed",
            "[1] ['-n', '5', '--help'] ",
        ]


def test_thread_pools_share_the_cores_unless_the_user_has_chosen(processes):
    def main():
        print(os.environ["OMP_NUM_THREADS"], os.environ["OPENBLAS_NUM_THREADS"])

    cores = len(os.sched_getaffinity(0))
    threads = int(processes.check(2, main).stdout.split()[1])
    assert 1 <= threads <= max(1, cores // 2)
    assert processes.check(1, main, env={"OMP_NUM_THREADS": "7"}).stdout == "[0] 7 7\n"


@pytest.mark.parametrize("how", ["raises", "refused argument", "killed", "before joining"])
def test_the_first_cause_is_printed_last(processes, how):
    async def main(how):
        import atexit

        culprit = os.environ["NEXUS_TRIO_RANK"] == "1"
        if os.environ["NEXUS_TRIO_RANK"] == "2":
            # This returns only when the launcher reads it, and so is through with starting ranks.
            print("." * 2**17, flush=True)
            os.mkdir("started")
        if culprit and how == "before joining":
            await until(lambda: os.path.exists("started"))
            raise OSError("no such data set")
        async with open_world() as comm:
            if culprit and how == "killed":
                os.kill(os.getpid(), signal.SIGKILL)
            if culprit:
                atexit.register(time.sleep, 0.5)  # The others exit first.
            if culprit and how == "raises":
                raise KeyError("the cause")
            await all_reduce(comm, 1, op="typo" if culprit else "sum")

    result = processes.job(3, main, how, options=["--grace", "60"])
    code, last_line, others_see = {
        "raises": (1, r"\[1\] KeyError: 'the cause'", "KeyError: 'the cause'"),
        "refused argument": (1, r"\[1\] ValueError: op must .*", ".*'typo'"),
        "killed": (137, "nexus-trio: .* rank 1 .* killed by SIGKILL", "nexus_trio.PeerFailed"),
        "before joining": (1, r"\[1\] OSError: no such data set", ".* rank 1 exited with code 1"),
    }[how]
    assert result.returncode == code
    assert "the job failed, first on rank 1 " in result.stderr
    assert re.fullmatch(last_line, result.stderr.splitlines()[-1])
    for rank in (0, 2):
        assert re.search(rf"^\[{rank}\] {others_see}", result.stderr, re.MULTILINE)


def test_a_rank_that_ends_well_without_joining_does_not_hang_the_others(processes):
    async def main():
        if os.environ["NEXUS_TRIO_RANK"] == "0":
            async with open_world():
                pass

    result = processes.job(2, main)
    assert result.returncode == 1
    assert "rank 1 exited with code 0 before the world had formed" in result.stderr


def test_a_failed_job_ends_the_ranks_that_do_not_end_by_themselves(processes):
    def main():
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        sys.exit(5) if os.environ["NEXUS_TRIO_RANK"] == "1" else time.sleep(600)

    assert processes.job(2, main, options=["--grace", "0.2"]).returncode == 5


def test_min_fails_the_job_when_too_few_remain(processes):
    def main():
        sys.exit(os.environ["NEXUS_TRIO_RANK"] != "0")

    assert processes.job(3, main, options=["--min", "2"]).returncode == 1


def test_one_job_may_open_several_worlds_in_turn(processes):
    async def main():
        for _ in range(10):
            async with open_world() as comm:
                assert await all_reduce(comm, 1) == 3

    processes.check(3, main)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_process_remains_five_seconds_after_a_signal_to_the_launcher(processes, number):
    async def main():
        async with open_world() as comm:
            subprocess.Popen(["sleep", "600"])
            if comm.rank == 0:
                os.setsid()
                signal.signal(signal.SIGINT, signal.SIG_IGN)
                signal.signal(signal.SIGTERM, signal.SIG_IGN)
            print("ready")
            time.sleep(600) if comm.rank == 0 else await barrier(comm)

    job = processes.start_job(3, main)
    for _ in range(3):
        assert "ready" in job.stdout.readline()
    family = [process.pid for process in psutil.Process(job.pid).children(recursive=True)]
    assert len(family) >= 6
    job.send_signal(number)
    wait_until(lambda: not any(map(is_running, family)), 5)
    assert finish(job).returncode == (-number if number == signal.SIGKILL else 128 + number)


def test_signals_are_passed_on(processes):
    async def main():
        with trio.open_signal_receiver(signal.SIGUSR1, signal.SIGTERM) as signals:
            print("ready")
            print((await anext(signals)), flush=True)
            print((await anext(signals)), flush=True)

    job = processes.start_job(1, main)
    assert job.stdout.readline() == "[0] ready\n"
    for number in (signal.SIGUSR1, signal.SIGTERM):
        job.send_signal(number)
        assert job.stdout.readline() == f"[0] {number:d}\n"
    assert "ended by SIGTERM" in finish(job).stderr


def test_killing_every_rank_leaves_no_file_segment_or_socket(processes):
    async def main():
        async with open_world() as comm:
            await all_reduce(comm, np.ones(MiB))
            print(os.getpid())
            await trio.sleep_forever()

    def names_in_use():
        return {*Path("/proc/net/unix").read_text().split()}

    segments = set(os.listdir("/dev/shm"))
    job = processes.start_job(3, main, env={"TMPDIR": str(processes.folder)})
    pids = [int(job.stdout.readline().split()[1]) for _ in range(3)]
    sockets = [each for pid in pids for each in psutil.Process(pid).net_connections("unix")]
    names = {each.laddr for each in sockets} & names_in_use()
    assert len(names) == 6  # Of the links and the monitors.
    for number in (signal.SIGSTOP, signal.SIGKILL):  # So that none can clean up after another.
        for pid in pids:
            os.kill(pid, number)
    assert finish(job).returncode == 137
    assert not names & names_in_use()
    assert not any(map(os.path.exists, names))
    assert set(os.listdir("/dev/shm")) <= segments
    assert os.listdir(processes.folder) == ["script0.py"]


@pytest.mark.exhaustive
def test_twenty_jobs_start_at_once(processes):
    async def main():
        async with open_world() as comm:
            print(await all_reduce(comm, 1))

    jobs = [processes.start_job(2, main) for _ in range(20)]
    for result in map(finish, jobs):
        assert (result.returncode, result.stdout.count("] 2\n")) == (0, 2), result.stderr


@pytest.mark.parametrize(
    ("arguments", "env", "text"),
    [
        (["-n2", "missing.py"], {}, "no file 'missing.py'"),
        (["-n0", "-m", "this"], {}, "-n"),
        (["-n2", "--min=3", "-m", "this"], {}, "--min"),
        (["-n2", "--max-restarts=3", "-m", "this"], {}, "needs --respawn"),
        (["-n2", "--transports=pigeon", "-m", "this"], {}, "'pigeon'.*Installed: .*tcp"),
        (["-n2", "-m", "this"], {"NEXUS_TRIO_TIMEOUT": "soon"}, "NEXUS_TRIO_TIMEOUT = 'soon'"),
    ],
)
def test_a_bad_command_line_starts_nothing(processes, arguments, env, text):
    result = processes.command("run", *arguments, env=env)
    assert (result.returncode != 0, result.stdout) == (True, "")
    assert re.search(text, result.stderr)
    assert "Traceback" not in result.stderr


def test_the_reprinted_traceback_keeps_its_chain(processes):
    def main():
        try:
            open("missing")  # noqa: SIM115
        except OSError as error:
            raise ValueError("no data") from error

    reprinted = processes.job(1, main).stderr.split("the job failed")[1]
    assert "FileNotFoundError" in reprinted
    assert reprinted.endswith("ValueError: no data\n")


def test_a_job_runs_with_closed_streams_and_no_home(processes):
    async def main():
        async with open_world():
            print("x" * MiB)

    closing = ["sh", "-c", 'exec "$@" <&- >&-', "sh"]
    processes.check(2, main, under=closing, env={"XDG_CONFIG_HOME": os.devnull})


def test_suspending_the_launcher_suspends_the_ranks(processes):
    def main():
        print(os.getpid())
        time.sleep(600)

    job = processes.start_job(1, main)
    both = [psutil.Process(int(job.stdout.readline().split()[1])), psutil.Process(job.pid)]
    for number, stopped in [(signal.SIGTSTP, 2), (signal.SIGCONT, 0)]:
        job.send_signal(number)
        wait_until(lambda n=stopped: [p.status() for p in both].count("stopped") == n, 30)
    job.terminate()
    finish(job)


def test_a_death_that_the_job_has_survived_is_not_named_as_its_cause():
    log = ExitLog(3, 1, 0)
    for rank, code, when in [(0, -9, 0), (2, 1, 60), (1, 1, 60.1)]:
        log.record(Exit(rank, f"rank {rank}", "", code), when)
    assert log.has_failed and log.first_cause({}).rank == 2
    assert log.first_cause({2: 0}).rank == 0  # Unless a rank says so.
