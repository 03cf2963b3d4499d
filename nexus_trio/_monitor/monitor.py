"""What a rank answers an operator. `messages` shows the conversation."""

import logging
import os
import shlex
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Protocol, TypeVar

import msgspec
import trio

from .._channel import CHANNEL_ERRORS, Channel
from .._config.settings import Config
from .._engine.causes import clip
from .._engine.record import clock
from .._engine.worlds.engine import Engine
from .._errors import NexusError, summarize
from .._printable import printable
from .._security.auth import Credentials
from .._startup.advertised import is_loopback
from .._startup.messages import Heard, Locate, Located, RankInfo
from .._startup.place import Place
from . import reading
from .door import Door
from .messages import (
    AskAfter,
    AskReport,
    AskStacks,
    Attend,
    Command,
    CommandName,
    Ending,
    Hearsay,
    History,
    Job,
    Load,
    Pace,
    Report,
    Training,
)
from .stacks import Loop

T = TypeVar("T")

_LONG_BLOCKED = 1.0  # Seconds. The watchdog ticks at least twice in one.
_TRIES = 5
_PARTING = 0.5  # Seconds in which to send an `Ending`.

logger = logging.getLogger("nexus_trio")

Request = Locate | AskReport | AskStacks | AskAfter | Command


class Trainer(Protocol):
    """The monitor's thread calls these."""

    def training(self) -> Training: ...

    def pace(self) -> Pace | None: ...

    def history(self) -> History: ...


class Monitor:
    """It is made by the task that opens a world. The layers above fill in its attributes.

    Attributes:
        commands: What the rank's own loop does on each that it takes.
        min_size, max_size: As for an elastic world.
        load: For a pool. The monitor's thread calls it.
    """

    _me: RankInfo
    _starting: Callable[[], str]

    def __init__(self, config: Config) -> None:
        self.commands: dict[CommandName, Callable[[], object]] = {}
        self.min_size = 1
        self.max_size: int | None = None
        self.trainer: Trainer | None = None
        self.load: Callable[[], Load] | None = None
        self._config = config
        self._loop = Loop()
        self._token = trio.lowlevel.current_trio_token()
        self._began = clock()
        self._door: Door | None = None
        self._world: tuple[Place, Engine] | None = None
        self._ending: Ending | None = None
        self._drains = 0  # Those that it has been given, or is about to be.

    # As start-up needs it

    def prepare(self, credentials: Credentials) -> None:
        self.close()
        self._door = Door(credentials, self._attend)

    def listen(self, host: str) -> int | None:
        assert self._door is not None
        first_port = 0 if self._config.monitor is True else self._config.monitor
        return self._door.listen(host, first_port) if first_port or not is_loopback(host) else None

    def open(self, me: RankInfo, starting: Callable[[], str]) -> None:
        assert self._door is not None
        self._me, self._starting = me, starting
        try:
            self._door.open()
        except (OSError, RuntimeError):  # It has no descriptor or no thread to spare.
            logger.debug("this rank will not answer `nexus-trio status`", exc_info=True)

    def show(self, place: Place, engine: Engine) -> None:
        self._world = place, engine

    def note_end(self, error: BaseException | None) -> None:
        """The rank's block has ended."""
        checkpoint = self.trainer.training().checkpoint if self.trainer else None
        self._ending = Ending("" if error is None else clip(summarize(error)), checkpoint)

    def close(self) -> None:
        if self._door is not None:
            self._door.close()
        self._door = self._world = self.trainer = self.load = None
        self.commands.clear()

    # In the monitor's thread

    async def _attend(self, channel: Channel) -> None:
        request: Request | Attend = await channel.receive(Request | Attend)
        if isinstance(request, Attend):
            await self._stay(channel, request)
        else:
            await channel.send(_retried(lambda: self._answer(request)))

    async def _stay(self, channel: Channel, request: Attend) -> None:
        """Until the caller hangs up, or `close` cancels this."""
        self._drains += request.is_to_leave
        try:
            await channel.send(Heard())
            await channel.receive(Heard)
        finally:
            self._drains -= request.is_to_leave
            if self._ending is not None:
                with trio.move_on_after(_PARTING, shield=True), suppress(*CHANNEL_ERRORS):
                    await channel.send(self._ending)

    def _answer(self, request: Request) -> msgspec.Struct:
        match request:
            case Locate():
                return Located(self._members() or [self._me])
            case AskReport():
                return self._report(request)
            case AskStacks(whole):
                return self._loop.stacks(whole=whole)
            case AskAfter(member):
                return self._hearsay(member)
            case Command(name):
                self._drains += name == "drain"
                self._token.run_sync_soon(self._obey, name)
                return Heard()

    def _obey(self, name: CommandName) -> None:
        """This alone runs in the rank's own loop, where the world may have ended by now."""
        if (action := self.commands.get(name)) is not None:
            with suppress(NexusError):
                action()

    def _members(self) -> list[RankInfo]:
        return [] if self._world is None else self._world[0].members()

    def _report(self, request: AskReport) -> Report:
        me = self._me if self._world is None else self._world[0].me
        addresses = me.homes or (self._config.rendezvous or "").split(",")
        job = Job(
            self._config.job and printable(self._config.job),
            printable(os.path.basename(sys.argv[0] if sys.argv else "")),
            list(filter(None, addresses)),
            me.elastic,
            list(self.commands),
            self.min_size,
            self.max_size,
            name_arguments(sys.argv[1:]),
        )
        report = Report(job, me, clock() - self._began, time.process_time(), _resident_bytes())
        if self._world is None:
            return msgspec.structs.replace(report, starting=self._starting())
        (place, engine), trainer, load = self._world, self.trainer, self.load
        epoch, infos = place.roster
        world = me.origin.token if me.origin else infos[0].token
        blocked = clock() - engine.activity.ticked_at
        return msgspec.structs.replace(
            report,
            world=world,
            epoch=epoch,
            members=None if request.known.get(world) == epoch else self._members(),
            is_leaving=self._drains > 0,
            doors=[place.address] if place.address else [],
            blocked=blocked if blocked > _LONG_BLOCKED else 0.0,
            where=self._loop.where(),
            waits=reading.read_waits(engine, self._loop),
            calls=reading.read_calls(engine),
            counts=reading.read_counts(engine),
            waiting=engine.waiting.share.read(),
            links=reading.read_links(engine),
            training=trainer and trainer.training(),
            pace=trainer and trainer.pace(),
            history=trainer.history() if trainer and request.with_history else None,
            load=load() if load else None,
        )

    def _hearsay(self, member: int) -> Hearsay:
        engine = self._world and self._world[1]
        if not engine or (peer := engine.peers.by_id.get(member)) is None:
            return Hearsay()
        is_here = peer.machine == engine.me.machine
        return Hearsay(is_here and is_stopped(peer.member.pid), peer.liveness.doing)


def _retried(read: Callable[[], T]) -> T:
    """A description may walk a container that the loop changes just then."""
    for _ in range(_TRIES - 1):
        with suppress(RuntimeError, LookupError):
            return read()
    return read()


def name_arguments(arguments: Sequence[str]) -> str:
    return printable(clip(shlex.join(map(str, arguments)), 1000))


def process_state(pid: int) -> str:
    """The kernel's letter for it, or "" if there is no such process."""
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2][:1].decode()
    return ""


def is_stopped(pid: int) -> bool:
    """By a signal or by a debugger."""
    return process_state(pid) in ("T", "t")


def _resident_bytes() -> int:
    with suppress(OSError):
        return int(Path("/proc/self/statm").read_bytes().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    return 0
