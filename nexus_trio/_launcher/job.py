"""Runs this host's ranks of one job, and says why the job failed if it did."""

import os
import signal
import socket
import subprocess
from collections.abc import AsyncIterator

import attrs
import trio

from .._config import PREFIX, Config
from .._errors import ConfigError, summarize
from .._member import name_rank
from .._startup.key import cluster_key, new_key
from .._startup.rendezvous import Rendezvous
from .hosts import Exit, Hosts, open_hosts, own_addresses
from .output import STDERR, STDOUT, Console, Relay
from .processes import ProcessGroup, describe_exit, thread_pool_sizes

_ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_OTHER_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGTSTP, signal.SIGCONT)


@attrs.define(eq=False)
class _Rank:
    number: int
    process: trio.Process
    stdout: Relay
    stderr: Relay
    stopped_by_us: bool = False


@attrs.frozen
class Failure:
    """The first cause of a job's failure."""

    rank: int
    code: int  # Negative for a signal.
    text: str
    last_words: list[bytes]


class Job:
    """`config` is that of the launcher itself: its size and its rank count hosts."""

    def __init__(
        self,
        command: list[str],
        config: Config,
        *,
        per_host: int,
        minimum: int,
        grace: float,
        prefix: bool,
    ) -> None:
        assert config.size is not None
        assert config.rank is not None
        self._command = command
        self._config = config
        self._size = config.size * per_host
        self._numbers = range(config.rank * per_host, (config.rank + 1) * per_host)
        self._minimum = minimum
        self._grace = grace
        self._prefix = prefix
        self.failure: Failure | None = None
        self.signal: int | None = None  # The one that ended the job.
        self._console = Console()
        self._group = ProcessGroup()
        self._rendezvous: Rendezvous | None = None  # Only host 0 has one.
        self._ranks: list[_Rank] = []
        self._failed: list[Exit] = []  # On all hosts, in the order of their deaths.
        self._ending = trio.Event()
        self._following = trio.CancelScope()  # The other hosts.
        self._patience = trio.CancelScope()  # For output that is still to be written.

    async def run(self, signals: AsyncIterator[int]) -> None:
        """Run until every rank has ended, and pass `signals` on to them."""
        key = self._key()
        with self._group:
            async with trio.open_nursery() as chores:
                chores.start_soon(self._forward_signals, signals)
                chores.start_soon(self._end_stragglers)
                with self._patience:
                    await self._run_among_hosts(key)
                chores.cancel_scope.cancel()

    def _key(self) -> str:
        try:
            return cluster_key(self._config)
        except ConfigError as error:
            if self._config.size != 1 or not isinstance(error.__cause__, OSError):
                raise
            return new_key()  # There is no home to keep one in, and these ranks need none.

    async def _run_among_hosts(self, key: str) -> None:
        per_host, alone = len(self._numbers), self._config.size == 1
        options = f"-n {per_host} --min {self._minimum}"
        async with open_hosts(self._config, key, per_host, options, on_loopback=alone) as hosts:
            self._rendezvous = hosts.rendezvous
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._follow, hosts)
                await self._run_ranks(hosts, self._environments(hosts.address, key))
            await self._conclude(hosts)

    def _environments(self, rendezvous: str, key: str) -> dict[int, dict[str, str]]:
        shared = {"PYTHONUNBUFFERED": "1"} | os.environ | thread_pool_sizes(len(self._numbers))
        settings = {
            "rendezvous": rendezvous,
            "job": self._config.job or "",
            "size": self._size,
            "key": key,
            "transports": ",".join(map(str, self._config.transports)),
        }
        environments = {}
        for local_rank, number in enumerate(self._numbers):
            own = settings | {"rank": number} | own_addresses(self._config, local_rank)
            environments[number] = shared | {PREFIX + name.upper(): str(own[name]) for name in own}
        return environments

    async def _run_ranks(self, hosts: Hosts, environments: dict[int, dict[str, str]]) -> None:
        async with trio.open_nursery() as relays:
            async with trio.open_nursery() as watchers:
                for number, environment in environments.items():
                    if self._ending.is_set():
                        await hosts.report(Exit(number, f"rank {number}", "was not started", 1))
                    else:
                        rank = await self._start(number, environment, relays)
                        watchers.start_soon(self._watch, rank, hosts)
            self._group.kill()  # What the ranks have left running may hold their pipes open.
            for rank in self._ranks:
                rank.stdout.finish()
                rank.stderr.finish()

    async def _start(self, number: int, environment: dict[str, str], relays: trio.Nursery) -> _Rank:
        # Ranks are not in the terminal's foreground, where a read from it would stop them.
        inherits_input = number == 0 and not os.isatty(0)
        try:
            process = await trio.lowlevel.open_process(
                self._command,
                env=environment,
                stdin=None if inherits_input else subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                process_group=self._group.id,
            )
        except OSError as error:
            raise ConfigError(f"rank {number} cannot be started: {summarize(error)}") from error
        assert process.stdout is not None
        assert process.stderr is not None
        prefix = f"[{number}] ".encode() if self._prefix else b""
        rank = _Rank(
            number,
            process,
            Relay(process.stdout, self._console, STDOUT, prefix),
            Relay(process.stderr, self._console, STDERR, prefix),
        )
        relays.start_soon(rank.stdout.run)
        relays.start_soon(rank.stderr.run)
        self._ranks.append(rank)
        self._update_group()
        return rank

    async def _watch(self, rank: _Rank, hosts: Hosts) -> None:
        code = await rank.process.wait()
        self._update_group()
        name = name_rank(rank.number, socket.gethostname(), rank.process.pid)
        if code != 0 and rank.stopped_by_us:
            exit = Exit(rank.number, name, "did not end by itself", 1)
        else:
            exit = Exit(rank.number, name, describe_exit(code), code)
        async with trio.open_nursery() as nursery:  # Neither may hold up the other.
            nursery.start_soon(hosts.report, exit)
            await self._note(exit)

    async def _follow(self, hosts: Hosts) -> None:
        with self._following:
            await hosts.follow(self._note)

    async def _note(self, exit: Exit) -> None:
        if self._rendezvous is not None:
            self._rendezvous.rank_exited(exit.rank, exit.how)
        if exit.code == 0:
            return
        self._failed.append(exit)
        remaining = self._size - len(self._failed)
        if remaining < self._minimum:
            self._ending.set()
        elif self.signal is None:
            await self._say(f"{exit.name} {exit.how}. {remaining} go on.")

    def _update_group(self) -> None:
        living = (rank.process for rank in self._ranks if rank.process.returncode is None)
        self._group.set_ranks(process.pid for process in living)

    # Ending

    async def _forward_signals(self, signals: AsyncIterator[int]) -> None:
        async for number in signals:
            self._send(number)
            if number == signal.SIGTSTP:
                signal.raise_signal(signal.SIGSTOP)
            if number in _ENDING_SIGNALS and self.signal is None:
                self.signal = number
                self._ending.set()
                self._following.cancel()
                wait = self._grace + 1 if self._ranks else 0
                self._patience.deadline = trio.current_time() + wait

    async def _end_stragglers(self) -> None:
        """Ranks first get time to end by themselves, and so to say what they saw."""
        await self._ending.wait()
        await trio.sleep(self._grace / 2)
        for rank in self._ranks:
            rank.stopped_by_us = rank.process.returncode is None
        if self.signal is None:
            self._send(signal.SIGTERM)
        await trio.sleep(self._grace / 2)
        self._group.kill()
        self._send(signal.SIGKILL)  # A rank may have moved to another group.

    def _send(self, number: int) -> None:
        for rank in self._ranks:
            rank.process.send_signal(number)

    async def _conclude(self, hosts: Hosts) -> None:
        if self.signal is not None:
            await self._say(f"the job was ended by {signal.Signals(self.signal).name}")
            self._patience.cancel()  # The other hosts may go on.
        elif self._ending.is_set():
            cause = await hosts.agree_on(await self._first_cause())
            ours = {rank.number: rank for rank in self._ranks}.get(cause.rank)
            last_words = ours.stderr.last_words() if ours and cause.code > 0 else []
            text = f"{cause.name}, which {cause.how}"
            self.failure = Failure(cause.rank, cause.code, text, last_words)
            await self._say(f"the job failed, first on {text}")
            await self._console.write(STDERR, f"[{cause.rank}] ".encode(), last_words)

    async def _first_cause(self) -> Exit:
        """The first rank to exit may only have been the quickest to react: follow its blame."""
        failed = {exit.rank: exit for exit in self._failed}
        exit = self._failed[0]
        if self._rendezvous is not None:
            with trio.move_on_after(1):
                await self._rendezvous.visitors.wait_for_none()
            while (blamed := self._rendezvous.blames.pop(exit.rank, None)) in failed:
                exit = failed[blamed]
        return exit

    async def _say(self, text: str) -> None:
        await self._console.write(STDERR, b"nexus-trio: ", [text.encode()])


def signals_to_forward() -> list[signal.Signals]:
    """Under nohup, a hang-up is to be ignored."""
    ignored = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [
        each for each in _ENDING_SIGNALS + _OTHER_SIGNALS if not (ignored and each == signal.SIGHUP)
    ]
