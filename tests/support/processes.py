"""Ways to run ranks in real processes."""

import inspect
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import psutil

from support import ROOT, forking
from support.forking import PYTHONPATH

_PRELUDE = """\
import os, signal, subprocess, sys, time
import numpy as np, trio
from nexus_collectives import *
from nexus_trio import *
from support import MiB, until
from support.transports import config_for
from support.processes import peak_memory
"""


def peak_memory():
    """The most memory that this process has held, shared memory included, in bytes."""
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["VmHWM"].split()[0]) * 1024


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def children():
    """Those of this process, without its fork servers."""
    servers = {each.pid for each in forking.servers.values()}
    return [each for each in psutil.Process().children() if each.pid not in servers]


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

    def start(self, *arguments, env=None, under=(), fresh=False, **options):
        """Start Python. It is forked from a server, unless it must be `fresh`: see `forking`."""
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
        process = (subprocess.Popen if fresh else forking.Popen)(
            [*under, sys.executable, *map(str, arguments)],
            env=os.environ | {"PYTHONPATH": PYTHONPATH} | (env or {}),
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
        # What they leave is adopted by this process, which `forking` has made a subreaper.
        while orphans := children():
            for each in orphans:
                each.kill()
                each.wait()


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
