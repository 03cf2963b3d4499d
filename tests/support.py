"""What many tests share: a stream plugin, and ways to run ranks in real processes."""

import inspect
import os
import secrets
import socket
import subprocess
import sys
import textwrap
import time
from contextlib import asynccontextmanager
from pathlib import Path

import psutil
import trio

import nexus_trio

ROOT = Path(__file__).parent.parent
KEY = "a key for the tests, and nothing else"
MiB = 2**20


class UnixTransport:
    """A whole third-party plugin, of the kind that only gives streams."""

    api_version = 1
    traits = nexus_trio.Traits(same_host=True)

    def __init__(self, config):
        pass

    @asynccontextmanager
    async def listen(self, host):
        address = f"nexus-trio-test-{secrets.token_hex(8)}"
        with trio.socket.socket(socket.AF_UNIX) as sock:
            await sock.bind(f"\0{address}".encode())
            sock.listen()
            yield address, trio.SocketListener(sock)

    @asynccontextmanager
    async def connect(self, address):
        async with await trio.open_unix_socket(f"\0{address}") as stream:
            yield stream


# quic has no lifeline, so it takes one from tcp. test_quic_worlds.py has it alone.
TRANSPORTS = {"shm": ["shm"], "tcp": ["tcp"], "quic": ["quic", "tcp"], "stream": [UnixTransport]}
# For tests of algorithms that move hundreds of megabytes, which take long on quic.
FAST_TRANSPORTS = [name for name in TRANSPORTS if name != "quic"]


def config_for(transport, **settings):
    return nexus_trio.Config(transports=TRANSPORTS[transport], **settings)


def peak_memory():
    """The most memory that this process has held, shared memory included, in bytes."""
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["VmHWM"].split()[0]) * 1024


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_until(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"not true after {seconds} s"
        time.sleep(0.01)


async def until(condition):
    while not condition():  # noqa: ASYNC110
        await trio.sleep(0.002)


_PRELUDE = """\
import os, signal, subprocess, sys, time
import numpy as np, trio
from nexus_collectives import *
from nexus_trio import *
from support import MiB, config_for, peak_memory, until
"""


class Processes:
    """Runs a function's source in new processes. It sees only `_PRELUDE` and its arguments."""

    def __init__(self, folder):
        self.folder = folder
        self._started = []

    def script(self, function, *args):
        source = textwrap.dedent(inspect.getsource(function))
        runner = "trio.run({}, *{})" if inspect.iscoroutinefunction(function) else "{}(*{})"
        path = self.folder / f"script{len(self._started)}.py"
        path.write_text(f"{_PRELUDE}{source}\n{runner.format(function.__name__, args)}\n")
        return str(path)

    def start(self, *arguments, env=None, under=(), **options):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
        process = subprocess.Popen(
            [*under, sys.executable, *map(str, arguments)],
            env=os.environ | {"PYTHONPATH": str(ROOT / "tests")} | (env or {}),
            cwd=self.folder,
            **options,
        )
        self._started.append(process)
        return process

    def start_job(self, n, function, *args, options=(), **keywords):
        script = self.script(function, *args)
        return self.start("-m", "nexus_trio", "run", "-n", n, *options, script, **keywords)

    def job(self, n, function, *args, **keywords):
        """Run a job under the launcher to its end."""
        return finish(self.start_job(n, function, *args, **keywords))

    def check(self, n, function, *args, **keywords):
        """Run a job that must succeed."""
        result = self.job(n, function, *args, **keywords)
        assert result.returncode == 0, result.stderr
        return result

    def command(self, *arguments, **keywords):
        return finish(self.start("-m", "nexus_trio", *arguments, **keywords))

    def close(self):
        for process in self._started:
            with process:
                process.kill()


def finish(process):
    stdout, stderr = process.communicate()
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def make(*arguments, env=None):
    """Run a target that must succeed, in the environment of these tests: nothing is installed."""
    made = [".venv/has-demo", ".venv/has-test", ".venv/mpich/bin/mpiexec"]
    options = [*(f"--old-file={each}" for each in made), f"BIN={Path(sys.executable).parent}"]
    result = subprocess.run(
        ["make", *options, *arguments],
        cwd=ROOT,
        env=os.environ | {"MAKEFLAGS": ""} | (env or {}),
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result
