"""An operator's commands, and jobs to use them on."""

# ruff: noqa: F821 (The jobs see the prelude of processes.py.)

import json
import os
import secrets

import pytest

from support import wait_until
from support.processes import finish


class Operator:
    """It sets a key of its own, so that it finds only the jobs of its test."""

    def __init__(self, processes, monkeypatch):
        self.key = secrets.token_hex(16)
        self._processes = processes
        monkeypatch.setenv("NEXUS_TRIO_KEY", self.key)

    def start(self, *arguments, on=None):
        if on is not None:
            return on.python("-m", "nexus_trio", *arguments, key=self.key)
        return self._processes.start("-m", "nexus_trio", *arguments)

    def run(self, *arguments, on=None):
        return finish(self.start(*arguments, on=on))

    def say(self, *arguments, on=None):
        """The output of a command that must succeed."""
        result = self.run(*arguments, on=on)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def refusal(self, *arguments, on=None):
        result = self.run(*arguments, on=on)
        assert result.returncode and "Traceback" not in result.stderr, result
        return result.stderr

    def status_when(self, condition, *arguments, on=None):
        """The first status that meets `condition`."""
        seen = []

        def is_met():
            result = self.run("status", "--json", *arguments, on=on)
            assert "Traceback" not in result.stderr, result.stderr
            seen[:] = [result.stderr or json.loads(result.stdout)]
            return result.returncode == 0 and condition(seen[0])

        try:
            wait_until(is_met, 90)
        except AssertionError as error:
            raise AssertionError(f"the last status was {seen}") from error
        return seen[0]


def verdict_is(kind, *ranks):
    return lambda status: (
        (status["verdict"]["kind"], status["verdict"]["ranks"]) == (kind, [*ranks])
    )


def trains_on(size):
    def condition(status):
        return len(status["ranks"]) == size and all(each["pace"] for each in status["ranks"])

    return condition


def require(program):
    """Skip the test without it, but not in CI."""
    if not os.path.exists(program or ""):
        give_up = pytest.fail if os.environ.get("REQUIRE_PROGRAMS") else pytest.skip
        give_up("it needs openssh-server, openssh-client, chromium and chromium-driver")


async def hang(elastic=False):
    """Rank 2 makes 500 calls, and the others one more."""
    from nexus_elastic import open_elastic_world

    def load_batch():
        time.sleep(600)

    async with (open_elastic_world if elastic else open_world)() as world:
        comm, x = world.comm if elastic else world, np.zeros(2)
        await barrier(comm)
        for count in range(501):
            if (comm.rank, count) == (2, 500):
                load_batch()
            await all_reduce(comm, x)


async def train_on(options):
    """Until it is stopped, unless the options say otherwise. A file `slow` may name a pid, and
    while there is a file `hold` no batch ends."""
    from pathlib import Path

    from nexus_elastic.training import train
    from support.models import SGD, linear, points, squared_error

    def loss(model, batch):
        is_slow = (slow := Path("slow")).exists() and slow.read_text() == str(os.getpid())
        time.sleep(0.14 if is_slow else 0.02)
        while os.path.exists("hold"):
            time.sleep(0.01)
        return squared_error(model, batch)

    def log(worker, _):
        worker.log({"<script>document.title = 'run'</script><img src=x>": 1 / (1 + worker.steps)})

    model, options = linear(), {"epochs": 10**6, "batch_size": 4} | options
    result = await train(model, SGD(model), points(96), loss, on_step=log, **options)
    print(result.complete, *(each.tolist() for each in model.params.values()))
