"""The block of one rank, and the tasks behind it: what fixed and elastic worlds have in common."""

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, closing
from typing import Generic, Protocol, TypeVar

import trio

from ._config.settings import Config, check_launcher, resolve_config
from ._engine.causes import Cause, cause_of, raised
from ._engine.connection import CloseNotice
from ._engine.worlds.engine import Engine
from ._errors import NexusError
from ._fork import end_child
from ._member import name_client
from ._monitor.monitor import Monitor
from ._site import SITE, is_simulated
from ._startup.join import join_world
from ._startup.messages import Blame, Refusal
from ._startup.place import Place
from ._startup.runs import RunEntry
from ._ungrouped import ungrouped

CLOSING_TIME = 2.0  # The longest that close notices and transports may take to end.


class WorldDriver(Protocol):
    """Runs a rank's engine, once start-up has given the rank its place in a world."""

    @property
    def engine(self) -> Engine: ...

    async def run(self) -> None:
        """Return once the engine has closed."""

    async def leave(self) -> None:
        """The block has ended well."""

    def error(self, fatal_cause: Cause) -> NexusError: ...


T = TypeVar("T", bound=WorldDriver)
Start = Callable[[Config, Place, Monitor], T]


@asynccontextmanager
async def open_rank(
    config: Config | None,
    start: Start[T],
    *,
    elastic: bool,
    run: int | None = None,
    retry_key: Sequence[object] = (),
) -> AsyncIterator[T]:
    """`run` and `retry_key` are for an elastic world: see `RunEntry`."""
    require_trio()
    config = SITE.get().adapt(resolve_config(config))
    check_launcher(config)
    entry = RunEntry(config, run, retry_key) if elastic else None
    rank = _Rank(config, start, entry)
    outcome: BaseException | None = None
    with ungrouped():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(rank.run)
            # The block's exception is kept out of the nursery, which would wrap it in a group.
            try:
                driver = await rank.wait_open()
                engine = driver.engine
                with engine.lifecycle.scope:
                    try:
                        yield driver
                    except BaseException as error:
                        if engine.lifecycle.forked:
                            end_child(error)
                        if not is_clean_exit(error):
                            raise
                        outcome = error
                    if engine.lifecycle.forked:
                        end_child(None)
                    await driver.leave()
                if rank.refusal is not None:
                    raise rank.refusal.as_error(engine.me.name)
                if engine.lifecycle.fatal_cause is not None:
                    raise driver.error(engine.lifecycle.fatal_cause)
            except BaseException as error:
                outcome = error
            nursery.cancel_scope.shield = True
            if entry is not None:
                entry.end(outcome)
            rank.close(None if is_clean_exit(outcome) else outcome)
    if outcome is not None:
        try:
            raise outcome
        finally:
            del outcome  # Or its traceback, which holds this frame, would form a cycle.


async def _take_clients(place: Place, engine: Engine) -> None:
    if place.mesh is not None:
        async for connection in place.mesh.clients:
            engine.link_outsider(connection, name_client(connection.profile.member))


def require_trio() -> None:
    if not trio.lowlevel.in_trio_task():
        raise RuntimeError(
            "nexus-trio's async functions run only under trio, so start yours with "
            "`trio.run(main)`. From asyncio, give trio a thread with "
            "`await asyncio.to_thread(trio.run, main)`, or use `open_blocking_world`."
        )


def is_clean_exit(error: BaseException | None) -> bool:
    return isinstance(error, SystemExit) and error.code in (0, None)


class _Rank(Generic[T]):
    """The tasks behind one block. No cancellation reaches them, so that shielded clean-up in the
    block can still communicate, and the peers are always told why it ended."""

    def __init__(self, config: Config, start: Start[T], run: RunEntry | None) -> None:
        self.refusal: Refusal | None = None  # Why the world must end, if its home has said so.
        self._config = config
        self._start = start
        self._run = run
        self._monitor = Monitor(config)
        self._scope = trio.CancelScope(shield=True)
        self._opened = trio.Event()
        self._driver: T | None = None
        self._culprit: int | None = None

    @trio.lowlevel.enable_ki_protection
    async def run(self) -> None:
        config, run, monitor = self._config, self._run, self._monitor
        answering = monitor if config.monitor and not is_simulated() else None
        joining = join_world(config, elastic=run is not None, run=run, monitor=answering)
        with self._scope, closing(monitor):
            async with joining as place:
                self._driver = self._start(config, place, monitor)
                monitor.show(place, self._driver.engine)
                place.on_refusal = self._give_way
                self._opened.set()
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(_take_clients, place, self._driver.engine)
                    await self._driver.run()
                    nursery.cancel_scope.cancel()
                if self._culprit is not None:
                    await place.tell(Blame(self._culprit))

    def _give_way(self, refusal: Refusal) -> None:
        assert self._driver is not None
        self.refusal = refusal
        self._driver.engine.lifecycle.scope.cancel()

    async def wait_open(self) -> T:
        await self._opened.wait()
        assert self._driver is not None
        return self._driver

    def close(self, error: BaseException | None) -> None:
        if self._driver is None:
            self._scope.cancel()
            return
        self._scope.deadline = trio.current_time() + CLOSING_TIME
        self._monitor.note_end(error)
        engine = self._driver.engine
        if error is None:
            engine.close(CloseNotice())
            return
        me, cause = engine.me, cause_of(error)
        because = cause if cause is not None and cause.is_fatal else None
        engine.close(CloseNotice(raised(me.member, me.name, error), because))
        blameless = cause is not None and (cause.is_fatal or cause.kind == "aborted")
        self._culprit = cause.members[0] if cause and blameless else me.member.id
