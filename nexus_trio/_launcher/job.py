"""Runs this host's ranks of one job, and says why the job failed if it did."""

import os
import signal
import socket
import subprocess
import sys
from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager
from functools import partial

import attrs
import trio

from .._config.settings import PREFIX, Config
from .._errors import ConfigError, summarize
from .._member import name_rank
from .._printable import printable
from .._security.key import cluster_key, new_key
from .._witness import RESPAWNS, VARIABLE
from .environment import environments
from .exits import Exit, ExitLog, Fate, Standing
from .guest import Invitation, open_guest
from .hosts import Hosts, open_hosts
from .layout import Layout
from .output import STDERR, STDOUT, Console, Relay
from .processes import ProcessGroup, describe_exit
from .witness import WitnessStand

ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_OTHER_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGTSTP, signal.SIGCONT)
_GRACE = 3.0  # Seconds.
_TIME_TO_SAVE = 300.0
_GUESTS_END = 3.0  # Seconds, in which ranks that have joined usually end too.
_PREEMPTED = (128 + signal.SIGTERM, 128 + signal.SIGHUP)  # Exit codes, after a save.
_SEQUELS = {
    "left": "It was told to end, and has saved its work.",
    "failed": "{remaining} go on.",
    "replaced": "Starting a replacement.",
    "too late": "The job had ended before it could join.",
    "behind": "The job had gone on to a later run, so it is not replaced.",
}


@attrs.define(eq=False)
class _Rank:
    name: str
    process: trio.Process
    stdout: Relay
    stderr: Relay
    stopped_by_us: bool = False
    voted_out: bool = False  # And that is why it was killed.
    killed_after: float | None = None  # Seconds since the job began to end.


@attrs.frozen
class Failure:
    """The first cause of a job's failure."""

    rank: int
    code: int  # Negative for a signal.
    text: str
    last_lines: list[bytes]


class Job:
    """`config` is that of the launcher itself: its size and its rank count hosts.

    Args:
        restarts: How many of this host's dead ranks may be replaced.
        on_loopback: Whether the rendezvous picks its own port, in place of `config.rendezvous`.
        grace: With None it is the default, which is longer for a rank that saves its work.
        invitation: To a job that the ranks are to join. `minimum` then counts only them.
        shares_console: With the other hosts' launchers, so that each speaks only of its own ranks.
    """

    def __init__(
        self,
        command: list[str],
        config: Config,
        layout: Layout,
        *,
        minimum: int,
        restarts: int = 0,
        on_loopback: bool = True,
        grace: float | None,
        prefix: bool,
        invitation: Invitation | None = None,
        shares_console: bool = False,
    ) -> None:
        size = layout.size if invitation is None else len(layout.own_slots)
        self._command = command
        self._config = config
        self._layout = layout
        self._invitation = invitation
        self._shares_console = shares_console
        self._options = f"-n {layout} --min {minimum}"
        self._exit_log = ExitLog(size, minimum, restarts)
        self._respawns = restarts > 0
        self._tolerant = restarts > 0 or minimum < size or invitation is not None
        self._on_loopback = on_loopback
        self._grace = _GRACE if grace is None else grace
        self._saving = trio.CancelScope()  # Around the wait for ranks that save.
        self._time_to_save = _TIME_TO_SAVE if grace is None else 0
        self._savers: set[int] = set()
        self._prefix = prefix
        self.failure: Failure | None = None
        self.signal: int | None = None  # The one that ended the job.
        self._console = Console()
        self._group = ProcessGroup()
        self._ranks: list[_Rank] = []
        self._between_runs: dict[int, bool] = {}  # By slot, as `ExitLog.judge` takes it.
        self._ending = trio.Event()
        self._following = trio.CancelScope()  # The other hosts.
        self._patience = trio.CancelScope()  # For output that is still to be written.

    @property
    def exit_code(self) -> int:
        if self.signal is not None:
            return 128 + self.signal
        code = 0 if self.failure is None else self.failure.code
        return code if code >= 0 else 128 - code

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
        one_host = self._config.size == 1
        try:
            return cluster_key(self._config, or_host_key=one_host)
        except ConfigError as error:
            if not one_host or not isinstance(error.__cause__, OSError):
                raise
            return new_key()  # There is nowhere to keep one, and these ranks need none.

    async def _run_among_hosts(self, key: str) -> None:
        async with self._open_hosts(key) as hosts:
            async with trio.open_nursery() as witnessing:
                stand = WitnessStand(hosts, self._end_voted_out, self._grace, self._savers)
                hosts.on_rejoin = self._exit_log.lose_touch
                await witnessing.start(stand.serve)
                if hosts.has_rejoined:
                    self._exit_log.lose_touch(())
                    await self._say("the job is running already, so this host's ranks join it")
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(self._follow, hosts, stand)
                    await self._run_slots(hosts, key, stand.name)
                await self._stay_for_guests(hosts)
                await stand.finish()
                witnessing.cancel_scope.cancel()
            self._exit_log.close()
            await self._conclude(hosts)

    async def _stay_for_guests(self, hosts: Hosts) -> None:
        async def wait() -> None:
            await hosts.wait_for_guests()
            nursery.cancel_scope.cancel()

        async with trio.open_nursery() as nursery:
            nursery.start_soon(wait)
            with trio.move_on_after(_GUESTS_END):
                await self._ending.wait()
            if not self._ending.is_set():
                await self._say("ranks that have joined go on, so this stays as their rendezvous")
                await self._ending.wait()
            nursery.cancel_scope.cancel()

    def _open_hosts(self, key: str) -> AbstractAsyncContextManager[Hosts]:
        config, layout = self._config, self._layout
        if (invitation := self._invitation) is None:
            return open_hosts(config, key, layout, self._options, on_loopback=self._on_loopback)
        return open_guest(attrs.evolve(invitation, config=attrs.evolve(config, key=key)), layout)

    async def _run_slots(self, hosts: Hosts, key: str, witness: str) -> None:
        config, layout = self._config, self._layout
        size = layout.size if self._invitation is None else config.size or 1
        variables = environments(config, layout, size, hosts.address, key, hosts.store_port)
        async with trio.open_nursery() as relays:
            async with trio.open_nursery() as slots:
                for number, environment in zip(layout.own_slots, variables, strict=True):
                    environment[VARIABLE] = witness
                    environment[RESPAWNS] = "1" if self._exit_log.restarts else ""
                    await slots.start(self._fill, number, environment, hosts, relays)
            self._group.kill()  # What the ranks have left running may hold their pipes open.
            for rank in self._ranks:
                rank.stdout.finish()
                rank.stderr.finish()

    async def _fill(
        self,
        number: int,
        environment: dict[str, str],
        hosts: Hosts,
        relays: trio.Nursery,
        task_status: trio.TaskStatus[None],
    ) -> None:
        """Run a rank, and then its replacements."""
        first = environment if hosts.has_rejoined else environment | {f"{PREFIX}RANK": str(number)}
        rank = await self._start(number, first, relays, replacement=False)
        task_status.started()
        exit = await self._watch(number, rank, hosts, replacement=False)
        while exit.fate == "replaced":
            rank = await self._start(number, environment, relays, replacement=True)
            exit = await self._watch(number, rank, hosts, replacement=True)

    async def _start(
        self, number: int, environment: dict[str, str], relays: trio.Nursery, *, replacement: bool
    ) -> _Rank | None:
        if self._ending.is_set():
            return None
        # Ranks are not in the terminal's foreground, where a read from it would stop them.
        inherits_input = number == 0 and not replacement and not os.isatty(0)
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
            if not replacement:
                raise ConfigError(f"rank {number} cannot be started: {summarize(error)}") from error
            await self._say(f"a replacement cannot be started: {summarize(error)}")
            return None
        assert process.stdout is not None
        assert process.stderr is not None
        prefix = f"[{number}] ".encode() if self._prefix else b""
        rank = _Rank(
            _name(name_rank(number, socket.gethostname(), process.pid), replacement),
            process,
            Relay(process.stdout, self._console, STDOUT, prefix),
            Relay(process.stderr, self._console, STDERR, prefix),
        )
        relays.start_soon(rank.stdout.run)
        relays.start_soon(rank.stderr.run)
        self._ranks.append(rank)
        self._update_group()
        if self._ending.is_set():  # It may have missed the signals.
            rank.stopped_by_us = True
            process.kill()
        return rank

    async def _watch(
        self, number: int, rank: _Rank | None, hosts: Hosts, *, replacement: bool
    ) -> Exit:
        if rank is None:
            name = _name(f"rank {number}", replacement)
            exit = Exit(number, name, "was not started", 1, outsider=replacement)
        else:
            code = await rank.process.wait()
            self._update_group()
            how = describe_exit(code)
            if rank.killed_after is not None and code == -signal.SIGKILL:
                await self._say(
                    f"{rank.name} had not ended after {rank.killed_after:.0f} s, and has been "
                    "killed. What it had not saved is lost: see --grace."
                )
            is_preempted = code in _PREEMPTED and rank.process.pid in self._savers
            if code != 0 and rank.stopped_by_us:
                how, code = "did not end by itself", 1
            elif code != 0 and rank.voted_out:
                how, code = "was voted out of its world, and has been ended", 1
            standing = Standing()
            if self._tolerant:
                standing = await hosts.standing(socket.gethostname(), rank.process.pid)
            outsider = replacement and not standing.entered
            ending = self._ending.is_set()
            if not outsider:
                self._between_runs[number] = standing.stage == "over"
            between = self._between_runs.get(number, False)
            fate: Fate = "left"
            if ending or not is_preempted:
                fate = self._exit_log.judge(
                    code, standing, outsider=outsider, ending=ending, between_runs=between
                )
            exit = Exit(
                number, rank.name, how, code, fate, outsider, rank.process.pid, socket.gethostname()
            )
        async with trio.open_nursery() as nursery:  # Neither may hold up the other.
            nursery.start_soon(hosts.report, exit)
            await self._note(hosts, exit)
        return exit

    async def _follow(self, hosts: Hosts, stand: WitnessStand) -> None:
        with self._following:
            await hosts.follow(partial(self._note, hosts), partial(self._lose, hosts, stand))

    async def _lose(self, hosts: Hosts, stand: WitnessStand, host: int, slots: list[int]) -> None:
        """A closed connection proves no death, so in an elastic job the members decide."""
        name, home = hosts.name_of(host), hosts.rendezvous
        if not stand.has_met_member and not (home and home.has_met_member.is_set()):
            for slot in slots:
                how = f"was lost with the launcher of host {host}"
                await self._note(hosts, Exit(slot, f"rank {slot} (host {name})", how, 1))
            return
        self._exit_log.lose_touch(slots)
        if home is not None:
            home.stop_waiting_for(slots)
        await self._say(f"lost touch with the launcher of host {host} ({name}). Ranks here go on.")

    async def _note(self, hosts: Hosts, exit: Exit) -> None:
        self._exit_log.record(exit, trio.current_time())
        if hosts.rendezvous is not None:
            hosts.rendezvous.rank_exited(
                exit.rank,
                exit.how,
                exit.process,
                fate=exit.fate,
                job_failed=self._exit_log.has_failed,
            )
        if self._exit_log.has_failed:
            self._ending.set()
        elif self.signal is None and exit.code != 0 and self._speaks_of(exit):
            sequel = _SEQUELS[exit.fate].format(remaining=self._exit_log.remaining)
            is_ours = exit.rank in self._layout.own_slots
            if exit.fate == "failed" and is_ours and self._respawns and not self._exit_log.restarts:
                sequel += " --max-restarts allows no more replacements."
            await self._say(f"{exit.name} {exit.how}. {sequel}")

    def _speaks_of(self, exit: Exit) -> bool:
        return not self._shares_console or exit.rank in self._layout.own_slots

    def _update_group(self) -> None:
        living = (rank.process for rank in self._ranks if rank.process.returncode is None)
        self._group.set_ranks(process.pid for process in living)

    # Ending

    async def _forward_signals(self, signals: AsyncIterator[int]) -> None:
        async for number in signals:
            self._send(number)
            if number == signal.SIGTSTP:
                signal.raise_signal(signal.SIGSTOP)
            if number in ENDING_SIGNALS and self.signal is None:
                self.signal = number
                self._ending.set()
                self._following.cancel()
                if not self._ranks:
                    self._patience.cancel()
                elif self._ranks[0].killed_after is not None:
                    self._patience.relative_deadline = 1
            elif number == signal.SIGINT:
                self._saving.cancel()

    def _end_voted_out(self, pid: int) -> None:
        for rank in self._ranks:
            if rank.process.pid == pid and rank.process.returncode is None:
                rank.voted_out = True
                rank.process.kill()

    async def _end_stragglers(self) -> None:
        """Ranks first get time to end by themselves, and so to say what they saw."""
        await self._ending.wait()
        began = trio.current_time()
        await trio.sleep(self._grace / 2)
        for rank in self._ranks:
            rank.stopped_by_us = rank.process.returncode is None
        if self.signal is None:
            self._send(signal.SIGTERM)
        await trio.sleep(self._grace / 2)
        await self._wait_for_savers()
        for rank in self._ranks:
            rank.killed_after = trio.current_time() - began
        self._group.kill()
        self._send(signal.SIGKILL)  # A rank may have moved to another group.
        if self.signal is not None:
            self._patience.relative_deadline = 1

    async def _wait_for_savers(self) -> None:
        processes = [rank.process for rank in self._ranks if rank.process.pid in self._savers]
        self._saving.relative_deadline = self._time_to_save
        with self._saving:
            if self._time_to_save and any(each.returncode is None for each in processes):
                await self._say(
                    f"waiting up to {self._time_to_save:.0f} s for the ranks to save or finish "
                    "their work. Ctrl-C ends them now."
                )
                for process in processes:
                    await process.wait()

    def _send(self, number: int) -> None:
        for rank in self._ranks:
            rank.process.send_signal(number)

    async def _conclude(self, hosts: Hosts) -> None:
        if self.signal is not None:
            if not self._shares_console:
                await self._say(f"the job was ended by {signal.Signals(self.signal).name}")
            self._patience.cancel()  # The other hosts may go on.
        elif cause := await hosts.agree_on(await self._first_cause(hosts)):
            ours = {rank.name: rank for rank in self._ranks}.get(cause.name)
            last_lines = ours.stderr.last_lines() if ours and cause.code > 0 else []
            text = f"{cause.name}, which {cause.how}"
            self.failure = Failure(cause.rank, cause.code, text, last_lines)
            if self._speaks_of(cause):
                await self._say(f"the job failed, first on {text}")
                await self._console.write(STDERR, f"[{cause.rank}] ".encode(), last_lines)

    async def _first_cause(self, hosts: Hosts) -> Exit | None:
        if not self._exit_log.has_failed:
            return None
        if hosts.rendezvous is None:
            return self._exit_log.first_cause({})
        with trio.move_on_after(1):
            await hosts.rendezvous.clients.wait_for_none()
        return self._exit_log.first_cause(hosts.rendezvous.blames)

    async def _say(self, text: str) -> None:
        await self._console.write(STDERR, b"nexus-trio: ", [printable(text).encode()])


def _name(rank: str, replacement: bool) -> str:
    return f"the replacement of {rank}" if replacement else rank


def python_command(script: str, args: Sequence[str], *, is_module: bool) -> list[str]:
    return [sys.executable, "-m" if is_module else "--", script, *args]


def signals_to_forward() -> list[signal.Signals]:
    """Under nohup, a hang-up is to be ignored."""
    ignored = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [
        each for each in ENDING_SIGNALS + _OTHER_SIGNALS if not (ignored and each == signal.SIGHUP)
    ]
