"""`open_blocking_world`: a world for programs that do not run trio themselves."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from ._communicator import Communicator
from ._config.settings import Config
from ._portal import Portal
from ._world import OnFailure, open_world

T = TypeVar("T")


class BlockingWorld:
    """A world whose loop runs in a thread, and answers its peers while the program works."""

    comm: Communicator
    """Its async methods work only inside `run`, and so does `close`."""

    def __init__(self, portal: Portal[Communicator]) -> None:
        self._portal = portal
        self.comm = portal.value

    def run(self, async_fn: Callable[..., Awaitable[T]], *args: Any, **options: Any) -> T:
        """Return ``await async_fn(world.comm, *args, **options)``. Any thread may call this.

        Ctrl-C cancels the call, and is raised once that has ended. If another rank has failed and
        that has ended the world, this raises what `open_world` would.
        """
        return self._portal.call(async_fn, self.comm, *args, **options)


@contextmanager
def open_blocking_world(
    config: Config | None = None, *, on_failure: OnFailure = "abort"
) -> Iterator[BlockingWorld]:
    """As `open_world`, for a synchronous program.

    Nothing can cancel such a program's own code. So another rank's failure is raised by the next
    `BlockingWorld.run`, or else at the end of the block.
    """
    portal = Portal[Communicator]("open_blocking_world")
    with portal.holding(open_world(config, on_failure=on_failure)):
        yield BlockingWorld(portal)
