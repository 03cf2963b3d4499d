"""Runs the ranks of one job on this host, and says why it failed if it did."""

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
from .._startup.rendezvous import Rendezvous, open_rendezvous
from .._startup.venue import listen_on_loopback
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
    def __init__(
        self, command: list[str], config: Config, *, minimum: int, grace: float, prefix: bool
    ) -> None:
        assert config.size is not None
        self._command = command
        self._config = config
        self._size = config.size
        self._minimum = minimum
        self._grace = grace
        self._prefix = prefix
        self.failure: Failure | None = None
        self.signal: int | None = None  # The one that ended the job.
        self._console = Console()
        self._group = ProcessGroup()
        self._ranks: list[_Rank] = []
        self._failed: list[_Rank] = []  # In the order of their deaths.
        self._ending = trio.Event()
        self._patience = trio.CancelScope()  # For output that is still to be written.

    async def run(self, signals: AsyncIterator[int]) -> None:
        """Run until every rank has ended, and pass `signals` on to them."""
        try:
            key = cluster_key(self._config)
        except ConfigError as error:
            if not isinstance(error.__cause__, OSError):
                raise
            key = new_key()  # There is no home to keep one in, and these ranks need none.
        with self._group:
            async with (
                listen_on_loopback() as venue,
                open_rendezvous(venue, self._size, key) as rendezvous,
                trio.open_nursery() as chores,
            ):
                chores.start_soon(self._forward_signals, signals)
                chores.start_soon(self._end_stragglers)
                with self._patience:
                    await self._run_ranks(rendezvous, key)
                    await self._conclude(rendezvous)
                chores.cancel_scope.cancel()

    async def _run_ranks(self, rendezvous: Rendezvous, key: str) -> None:
        environment = os.environ | thread_pool_sizes(self._size)
        environment.setdefault("PYTHONUNBUFFERED", "1")
        environment[f"{PREFIX}RENDEZVOUS"] = rendezvous.address
        environment[f"{PREFIX}SIZE"] = str(self._size)
        environment[f"{PREFIX}KEY"] = key
        environment[f"{PREFIX}TRANSPORTS"] = ",".join(map(str, self._config.transports))
        async with trio.open_nursery() as relays:
            async with trio.open_nursery() as watchers:
                for number in range(self._size):
                    if self._ending.is_set():
                        break
                    rank = await self._start(number, environment, relays)
                    watchers.start_soon(self._watch, rank, rendezvous)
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
                env=environment | {f"{PREFIX}RANK": str(number)},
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

    async def _watch(self, rank: _Rank, rendezvous: Rendezvous) -> None:
        code = await rank.process.wait()
        self._update_group()
        rendezvous.rank_exited(rank.number, describe_exit(code))
        if code == 0:
            return
        self._failed.append(rank)
        remaining = self._size - len(self._failed)
        if remaining < self._minimum:
            self._ending.set()
        elif self.signal is None:
            await self._say(f"{_name(rank)} {describe_exit(code)}. {remaining} go on.")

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
                self._patience.deadline = trio.current_time() + self._grace + 1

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

    async def _conclude(self, rendezvous: Rendezvous) -> None:
        if self.signal is not None:
            await self._say(f"the job was ended by {signal.Signals(self.signal).name}")
        elif self._ending.is_set():
            with trio.move_on_after(1):
                await rendezvous.visitors.wait_for_none()
            rank = self._first_cause(rendezvous.blames)
            code = 1 if rank.stopped_by_us else rank.process.returncode
            assert code is not None
            how = "did not end by itself" if rank.stopped_by_us else describe_exit(code)
            last_words = rank.stderr.last_words() if code > 0 else []
            self.failure = Failure(rank.number, code, f"{_name(rank)}, which {how}", last_words)
            await self._say(f"the job failed, first on {self.failure.text}")
            await self._console.write(STDERR, f"[{rank.number}] ".encode(), last_words)

    def _first_cause(self, blames: dict[int, int]) -> _Rank:
        """The first rank to exit may only have been the quickest to react: follow its blame."""
        failed = {rank.number: rank for rank in self._failed}
        rank = self._failed[0]
        while (blamed := blames.pop(rank.number, None)) in failed:
            rank = failed[blamed]
        return rank

    async def _say(self, text: str) -> None:
        await self._console.write(STDERR, b"nexus-trio: ", [text.encode()])


def _name(rank: _Rank) -> str:
    return name_rank(rank.number, socket.gethostname(), rank.process.pid)


def signals_to_forward() -> list[signal.Signals]:
    """Under nohup, a hang-up is to be ignored."""
    ignored = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [
        each for each in _ENDING_SIGNALS + _OTHER_SIGNALS if not (ignored and each == signal.SIGHUP)
    ]
