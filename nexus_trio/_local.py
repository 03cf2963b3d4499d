"""`run_local`: a whole world inside one process."""

from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import attrs
import trio

from ._addresses import LOOPBACK
from ._arguments import world_size
from ._config.settings import Config, resolve_config
from ._engine.causes import cause_of
from ._rank import require_trio
from ._security.key import new_key
from ._startup.endpoints import listen_on_loopback
from ._startup.rendezvous import open_rendezvous
from ._ungrouped import ungrouped, without_cancellations
from ._world import OnFailure, open_world

T = TypeVar("T")


async def run_local(
    n: int,
    async_fn: Callable[..., Awaitable[T]],
    *args: Any,
    config: Config | None = None,
    on_failure: OnFailure = "abort",
) -> list[T]:
    """Run ``async_fn(comm, *args)`` on `n` ranks that are tasks of this process.

    They use the real transports. Returns their results by rank. If ranks raise, this raises the
    exception that began the trouble, as itself. Where `config` says how ranks meet, it is ignored.
    """
    require_trio()
    n = world_size(n)
    if not callable(async_fn):
        raise TypeError(f"async_fn must be an async function, not {type(async_fn).__name__}")
    base = resolve_config(config)
    key = new_key()
    results: dict[int, T] = {}
    errors: list[BaseException] = []

    def note(error: BaseException) -> bool:
        """Keep an error, unless it is a cancellation. `pytest.fail` raises no `Exception`."""
        if (rest := without_cancellations(error)) is not None:
            errors.append(rest)
        return rest is not None

    async def run_rank(rank: int, address: str, everyone: trio.CancelScope) -> None:
        config = attrs.evolve(
            base,
            rendezvous=address,
            size=n,
            rank=rank,
            key=key,
            listen=LOOPBACK,
            advertise=LOOPBACK,
            monitor=False,  # Nobody else has this key.
        )
        started = False
        try:
            async with open_world(config, on_failure=on_failure) as comm:
                started = True
                try:
                    results[rank] = await async_fn(comm, *args)
                except BaseException as error:
                    note(error)  # Now, so that errors are in the order of their raising.
                    raise
        except BaseException as error:
            if not note(error):
                raise
            if not started or isinstance(error, KeyboardInterrupt):
                everyone.cancel()

    with ungrouped():
        async with (
            listen_on_loopback() as bound,
            open_rendezvous(bound, n, key) as rendezvous,
            trio.open_nursery() as nursery,
        ):
            for rank in range(n):
                nursery.start_soon(run_rank, rank, rendezvous.address, nursery.cancel_scope)
    if errors:
        raise min(errors, key=lambda error: cause_of(error) is not None)
    return [results[rank] for rank in range(n)]
