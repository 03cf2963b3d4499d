"""Runs the launchers of one job to their end."""

import os
import secrets
import subprocess
import tempfile
import time
from contextlib import ExitStack
from typing import NamedTuple

import click

TIMEOUT = 600

# Each row of a table chooses these for itself, or stands for their defaults.
_NOT_INHERITED = ("NEXUS_TRIO_TRANSPORTS", "NEXUS_TRIO_ENCRYPT")


class Job(NamedTuple):
    commands: list[list[str]]  # They run side by side.
    env: dict[str, str]


def run_job(name: str, job: Job) -> str:
    """Return what the commands have printed. If one fails, stop the others and raise."""
    env = {key: value for key, value in os.environ.items() if key not in _NOT_INHERITED}
    env |= {"OMP_NUM_THREADS": "1", "NEXUS_TRIO_KEY": secrets.token_hex(16)} | job.env
    with tempfile.TemporaryFile("a+") as output, tempfile.TemporaryFile("a+") as log:
        with ExitStack() as stack:
            launchers = []
            for command in job.commands:
                launcher = subprocess.Popen(
                    command, env=env, stdin=subprocess.DEVNULL, stdout=output, stderr=log
                )
                launchers.append(stack.enter_context(launcher))
                stack.callback(launcher.terminate)
            problem = _wait(launchers)
        output.seek(0)
        log.seek(0)
        if problem:
            raise click.ClickException(f"{name} {problem}:\n{output.read()}{log.read()}")
        return output.read()


def _wait(launchers: list[subprocess.Popen[bytes]]) -> str | None:
    """Return what went wrong, if anything did."""
    deadline = time.monotonic() + TIMEOUT
    while time.monotonic() < deadline:
        codes = [each.poll() for each in launchers]
        if any(codes):
            return "failed"
        if None not in codes:
            return None
        time.sleep(0.1)  # Seldom, since the ranks need every core.
    return f"did not end within {TIMEOUT} s"
