"""`open_world`: one nursery that spans processes."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from typing import Literal

from ._communicator import Communicator
from ._config.settings import Config
from ._engine.causes import Cause
from ._engine.worlds.fixed import FixedEngine
from ._errors import NexusError
from ._monitor.monitor import Monitor
from ._rank import open_rank
from ._startup.place import Place

OnFailure = Literal["abort", "manual"]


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
    start = partial(_FixedWorld, aborts=on_failure == "abort")
    async with open_rank(config, start, elastic=False) as driver:
        yield driver.engine.world


class _FixedWorld:
    def __init__(self, config: Config, place: Place, _: Monitor, *, aborts: bool) -> None:
        me, profiles = place.me.profile, [info.profile for info in place.infos]
        self.engine = FixedEngine(config, me, profiles, place.connections, aborts=aborts)
        self.run = self.engine.run
        self.leave = self.engine.leave

    def error(self, fatal_cause: Cause) -> NexusError:
        return self.engine.world.error(fatal_cause, "open_world")
