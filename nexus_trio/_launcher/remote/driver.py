"""The command's end of `nexus-trio run --hostfile`. Nothing starts until every host is ready."""

import os
import shlex
import signal
import socket
import subprocess
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import suppress
from typing import TypeVar

import msgspec
import trio

from ..._addresses import LOOPBACK, join_address
from ..._errors import ConfigError
from ..._printable import printable
from ..._startup.advertised import is_loopback
from ..job import ENDING_SIGNALS, signals_to_forward
from ..output import STDERR, STDOUT, Console, Relay
from .hostfile import Host
from .messages import (
    MARK,
    NOT_BEGUN,
    PULSE,
    Hello,
    Plan,
    Ready,
    Signal,
    Start,
    Task,
    decode,
    encode,
    release,
)

T = TypeVar("T")

_AGENT = ["-P", "-m", f"{__package__}.agent"]
# ssh takes the first value that it is given, so the user's own options win.
_SSH_OPTIONS = ["BatchMode=yes", "ConnectTimeout=15", "ServerAliveInterval=10"]
_SSH_HAS_FAILED = 255
_TIME_TO_GET_READY = 60.0
_MOST_NOISE = 2**20  # Bytes that a login script may print.
_AT_ONCE = 32  # Logins. A jump host refuses many more.


class _NotReady(Exception):
    pass


class _Agent:
    """One host's, at the other end of `process`."""

    hello: Hello
    port: int

    def __init__(self, host: Host, process: trio.Process) -> None:
        assert process.stdin and process.stdout and process.stderr
        self.host = host
        self.process = process
        self.stdin, self.stdout, self.stderr = process.stdin, process.stdout, process.stderr
        self._telling = trio.StrictFIFOLock()

    async def tell(self, message: msgspec.Struct) -> None:
        with suppress(trio.BrokenResourceError, trio.ClosedResourceError):
            async with self._telling:
                await self.stdin.send_all(encode(message))

    async def get_ready(self, plan: Plan, python: str) -> None:
        self.hello = await self._hear(Hello, python)
        if self.hello.release != release():
            raise _NotReady(f"has nexus-trio {self.hello.release}, and this host has {release()}")
        await self.tell(plan)
        ready = await self._hear(Ready, python)
        if ready.problem is not None:
            raise _NotReady(ready.problem)
        self.port = ready.port

    async def _hear(self, kind: type[T], python: str) -> T:
        """The agent says no more until it is answered, so this cannot read too far."""
        text = b""
        while len(text) < _MOST_NOISE and (more := await self.stdout.receive_some()):
            text += more
            if (line := text.partition(MARK)[2]).endswith(b"\n"):
                return decode(line, kind)
        if len(text) >= _MOST_NOISE:
            raise _NotReady("prints without end as it logs in")
        said = b"".join([each async for each in self.stderr]).decode(errors="replace")
        reason = (said.strip().splitlines() or ["it has said nothing"])[-1].strip()
        if await self.process.wait() == _SSH_HAS_FAILED:
            raise _NotReady(f"cannot be reached by ssh: {reason}")
        raise _NotReady(f"has no {python} with this release of nexus-trio in it: {reason}")


class Driver:
    """
    Args:
        ssh: The command, with any options.
        python: Its path on every host.
        rendezvous: With None it is a free port on the first host.
    """

    def __init__(
        self,
        hosts: Sequence[Host],
        task: Task,
        key: str,
        *,
        ssh: Sequence[str],
        python: str,
        rendezvous: str | None,
    ) -> None:
        self._hosts = hosts
        self._task = task
        self._key = key
        self._ssh = ssh
        self._python = python
        self._rendezvous = rendezvous
        self._agents: dict[int, _Agent] = {}
        self._console = Console()
        self._signal: int | None = None  # The one that has ended the job.
        self._codes: list[int] = []  # Of the launchers whose end is known.
        self._has_lost_host = False
        self._getting_ready: trio.CancelScope | None = trio.CancelScope()

    async def run(self) -> int:
        """Return the job's exit code. Raises `ConfigError` if some host is not ready."""
        assert self._getting_ready is not None
        with trio.open_signal_receiver(*signals_to_forward()) as signals:
            try:
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(self._forward, signals)
                    with self._getting_ready:
                        await self._get_ready()
                    self._getting_ready = None
                    if self._signal is None:
                        await self._for_each(self._run_launcher)
                    nursery.cancel_scope.cancel()
            finally:
                await self._hang_up()
        if self._signal is not None:
            await self._say(f"the job was ended by {signal.Signals(self._signal).name}")
            return 128 + self._signal
        has_failed = self._has_lost_host and not (self._task.minimum and self._codes)
        return 1 if has_failed else next(filter(None, self._codes), 0)

    async def _for_each(self, action: Callable[[int], Awaitable[None]]) -> None:
        async with trio.open_nursery() as nursery:
            for number in range(len(self._hosts)):
                nursery.start_soon(action, number)

    # Getting ready

    async def _get_ready(self) -> None:
        problems: dict[int, str] = {}
        counts, limiter = [each.slots for each in self._hosts], trio.CapacityLimiter(_AT_ONCE)

        async def prepare(number: int) -> None:
            try:
                async with limiter:
                    agent = self._agents[number] = await self._call(self._hosts[number])
                    with trio.fail_after(_TIME_TO_GET_READY):
                        plan = Plan(self._task, self._key, counts, number)
                        await agent.get_ready(plan, self._python)
            except trio.TooSlowError:
                problems[number] = f"has not answered in {_TIME_TO_GET_READY:g} s"
            except _NotReady as problem:
                problems[number] = str(problem)

        await self._for_each(prepare)
        if problems:
            lines = [f"  {self._hosts[number]} {text}" for number, text in sorted(problems.items())]
            raise ConfigError(printable("\n".join(["nothing has been started:", *lines])))

    async def _call(self, host: Host) -> _Agent:
        command, environment = [self._python, *_AGENT], dict(os.environ)
        if _is_here(host):
            environment.pop("SSH_CONNECTION", None)
        else:
            options = [word for each in _SSH_OPTIONS for word in ("-o", each)]
            command = [*self._ssh, "-T", *options, str(host), shlex.join(command)]
        try:
            process = await trio.lowlevel.open_process(
                command,
                env=environment,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                start_new_session=True,  # Ctrl-C must not end ssh before the ranks have saved.
            )
        except OSError as error:
            raise _NotReady(f"needs {command[0]}, which cannot be run: {error.strerror}") from None
        return _Agent(host, process)

    def _meeting_place(self) -> str | None:
        """A name in the file may be known only to ssh. But ssh has found an address that works."""
        if self._rendezvous is not None or len(self._hosts) == 1:
            return self._rendezvous
        first, *others = (self._agents[number] for number in range(len(self._hosts)))
        found = [first.hello.own_address]
        if _is_here(first.host):
            found = [each.hello.callers_address for each in others]
        usable = [each for each in found if each and not is_loopback(each)]
        is_one_machine = all(each.hello.host == first.hello.host for each in others)
        fallback = LOOPBACK if is_one_machine else first.hello.host
        return join_address(usable[0] if usable else fallback, first.port)

    # Running

    async def _run_launcher(self, number: int) -> None:
        agent = self._agents[number]
        streams = (agent.stdout, STDOUT), (agent.stderr, STDERR)
        relays = [Relay(pipe, self._console, stream, b"") for pipe, stream in streams]
        await agent.tell(Start(self._meeting_place()))
        async with trio.open_nursery() as nursery:
            for relay in relays:
                nursery.start_soon(relay.run)
            async with trio.open_nursery() as pulses:
                pulses.start_soon(_keep_alive, agent)
                code = await agent.process.wait()
                pulses.cancel_scope.cancel()
            for relay in relays:
                relay.finish()
        if code == _SSH_HAS_FAILED or code < 0:
            self._has_lost_host = True
            sequel = "The others may go on." if self._task.minimum else "So does the job."
            await self._say(f"lost touch with {agent.host}, whose ranks end. {sequel}")
            if not self._task.minimum:
                await self._tell_all(signal.SIGTERM)
            return
        self._codes.append(1 if code == NOT_BEGUN else code)
        if code == NOT_BEGUN:
            await self._tell_all(signal.SIGTERM)

    async def _forward(self, signals: AsyncIterator[int]) -> None:
        async for number in signals:
            if number == signal.SIGTSTP:
                await self._say("a job on several hosts cannot be suspended. Ctrl-C ends it.")
            elif self._getting_ready is None:
                self._signal = self._signal or (number if number in ENDING_SIGNALS else None)
                await self._tell_all(number)
            elif number in ENDING_SIGNALS:
                self._signal = number
                self._getting_ready.cancel()

    async def _tell_all(self, number: int) -> None:
        async def tell(host: int) -> None:
            with trio.move_on_after(PULSE):  # The way to one host may be blocked.
                await self._agents[host].tell(Signal(int(number)))

        await self._for_each(tell)

    async def _hang_up(self) -> None:
        """An agent that is still there ends by itself when its input does."""
        with trio.CancelScope(shield=True):
            for agent in self._agents.values():
                for pipe in (agent.stdin, agent.stdout, agent.stderr):
                    await pipe.aclose()
            with trio.move_on_after(PULSE):
                for agent in self._agents.values():
                    await agent.process.wait()
            for agent in self._agents.values():
                agent.process.kill()
                await agent.process.wait()

    async def _say(self, text: str) -> None:
        await self._console.write(STDERR, b"nexus-trio: ", [printable(text).encode()])


async def _keep_alive(agent: _Agent) -> None:
    while True:
        await trio.sleep(PULSE)
        await agent.tell(Signal())


def _is_here(host: Host) -> bool:
    return not host.user and (
        host.name in ("localhost", socket.gethostname()) or is_loopback(host.name)
    )
