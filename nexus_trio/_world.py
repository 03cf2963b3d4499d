"""`open_world`: one nursery that spans processes."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Literal

import trio

from ._communicator import Communicator
from ._config import Config, resolve_config
from ._engine.causes import cause_of, raised
from ._engine.connection import Farewell
from ._engine.engine import Engine
from ._engine.group import Group
from ._errors import ungrouped
from ._fork import end_child
from ._site import SITE
from ._startup.join import join_world
from ._startup.messages import Blame

OnFailure = Literal["abort", "manual"]

_CLOSING_TIME = 2.0  # The longest that farewells and transports may take to end.


@asynccontextmanager
async def open_world(
    config: Config | None = None, *, on_failure: OnFailure = "abort"
) -> AsyncIterator[Communicator]:
    """Join the world that `config` describes, and give the communicator of all its ranks.

    Leaving the block waits for the other ranks to leave theirs. An exception that leaves the block,
    a cancellation included, comes out as itself and does not wait.

    Args:
        config: By default, the settings in the environment. With none there, a world of one.
        on_failure: What happens here when another rank raises or dies. With ``"abort"`` the block
            is cancelled, and raises `RemoteError` or `PeerFailed`. With ``"manual"`` only the calls
            that need that rank raise them.
    """
    if on_failure not in ("abort", "manual"):
        raise ValueError(f"on_failure must be 'abort' or 'manual', not {on_failure!r}")
    rank = _Rank(SITE.get().adapt(resolve_config(config)), aborts=on_failure == "abort")
    outcome: BaseException | None = None
    with ungrouped():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(rank.run)
            # The block's exception is kept out of the nursery, which would wrap it in a group.
            try:
                world = await rank.wait_open()
                with world.engine.scope:
                    try:
                        yield world
                    except BaseException as error:
                        if world.engine.forked:
                            end_child(error)
                        if not is_clean_exit(error):
                            raise
                        outcome = error
                    if world.engine.forked:
                        end_child(None)
                    await world.engine.leave()
                if world.engine.doom is not None:
                    raise world.error(world.engine.doom, "open_world")
            except BaseException as error:
                outcome = error
            nursery.cancel_scope.shield = True
            rank.close(None if is_clean_exit(outcome) else outcome)
    if outcome is not None:
        try:
            raise outcome
        finally:
            del outcome  # Or its traceback, which holds this frame, would form a cycle.


def is_clean_exit(error: BaseException | None) -> bool:
    return isinstance(error, SystemExit) and error.code in (0, None)


class _Rank:
    """The tasks behind one block. No cancellation reaches them, so that shielded clean-up in the
    block can still communicate, and the peers are always told why it ended."""

    def __init__(self, config: Config, *, aborts: bool) -> None:
        self._config = config
        self._aborts = aborts
        self._scope = trio.CancelScope(shield=True)
        self._opened = trio.Event()
        self._world: Group | None = None
        self._culprit: int | None = None

    @trio.lowlevel.enable_ki_protection
    async def run(self) -> None:
        with self._scope:
            async with join_world(self._config) as place:
                profiles = [card.profile for card in place.cards]
                engine = Engine(
                    self._config, place.me.profile, profiles, place.connections, aborts=self._aborts
                )
                self._world = Group(engine, [engine.peers[card.id] for card in place.cards])
                self._opened.set()
                await engine.run()
                if self._culprit is not None:
                    await place.tell(Blame(self._culprit))

    async def wait_open(self) -> Group:
        await self._opened.wait()
        assert self._world is not None
        return self._world

    def close(self, error: BaseException | None) -> None:
        if self._world is None:
            self._scope.cancel()
            return
        self._scope.deadline = trio.current_time() + _CLOSING_TIME
        engine = self._world.engine
        if error is None:
            engine.close(Farewell())
            return
        me, cause = engine.me, cause_of(error)
        because = cause if cause is not None and cause.is_fatal else None
        engine.close(Farewell(raised(me.member, me.name, error), because))
        blameless = cause is not None and (cause.is_fatal or cause.kind == "aborted")
        self._culprit = cause.members[0] if cause and blameless else me.member.id
