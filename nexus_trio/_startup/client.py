"""The client of the rendezvous. It finds that, which on rank 0 may mean to open it."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress

import trio

from .._addresses import split_scheme
from .._awake import sleep_awake
from .._channel import CHANNEL_ERRORS, Channel
from .._config.settings import Config
from .._errors import AuthError, ConfigError
from .._security.auth import Credentials
from .._ungrouped import ungrouped
from .callers import Callers
from .counter import TaskCounter
from .descriptors import is_shortage
from .dialing import explain, first_to_open
from .endpoints import connect_to, find_transport, open_listeners, ways_to
from .keeper import keep
from .rendezvous import Rendezvous, open_rendezvous
from .runs import RunEntry
from .trail import Trail

GRACE = 2.0  # For a rendezvous on this host to answer, and for closing messages.
_SECOND_OPINION = 1.0  # For another address to answer, once one has refused the key.
_HOST_AGAIN = 2.0  # Between tries to listen at an address that was busy.


class RendezvousClient:
    """What this opens stays open until `end`."""

    def __init__(
        self,
        nursery: trio.Nursery,
        config: Config,
        credentials: Credentials,
        name: str,
        run: RunEntry | None,
        callers: Callers,
    ) -> None:
        assert config.rendezvous is not None
        # The address of a member, by which this process joined an earlier run, has gone with that.
        homes = run.homes if run else []
        self.addresses = list(dict.fromkeys(config.rendezvous.split(",") + homes))
        self._run = run
        self._callers = callers
        self.hosted: Rendezvous | None = None
        self.troubles: dict[str, str] = {}  # Why each address has not answered.
        self._nursery = nursery
        self._config = config
        self._credentials = credentials
        self._name = name
        self._stop_hosting = trio.Event()
        self._listening = TaskCounter()
        self._hang_up = trio.Event()

    async def arrive(self) -> Channel:
        """Wait for as long as it takes: ranks start in any order."""
        run, addresses = self._run, self.addresses
        while True:
            if self.hosted is None and self._config.rank == 0:
                try:
                    if (channel := await self._find_or_host()) is not None:
                        return channel
                except ConfigError:
                    if run is None or run.previous is None:
                        raise
                    self.addresses = addresses  # A member of the last run has yet to let go of it.
            elif self.hosted is None and run is not None and run.may_host and run.homes:
                await self._host_if_free(run.homes[0])
            could_host = run is not None and (run.may_host or self._config.rank == 0)
            seconds = _HOST_AGAIN if could_host else self._config.unreachable_timeout
            if (channel := await self._try(self.addresses, seconds)) is not None:
                return channel  # Otherwise names are looked up again.

    async def stop_hosting(self) -> None:
        """Return once the address is free, since this rank may found another world there."""
        if self.hosted is not None:
            await self.hosted.wait_until_heard()
        self._stop_hosting.set()
        with trio.move_on_after(GRACE):
            await self._listening.wait_for_none()

    def hang_up(self) -> None:
        self._hang_up.set()

    def end(self) -> None:
        self._stop_hosting.set()
        self.hang_up()

    async def _find_or_host(self) -> Channel | None:
        """A rank 0 that was restarted may find members of its world at its other addresses."""
        channel = None
        if self._run is not None and len(self.addresses) > 1:
            with suppress(AuthError):
                channel = await self._try(self.addresses[1:], GRACE, again=False)
            self.troubles.clear()
        if channel is None:
            return await self._host()
        await self._host_if_free(self.addresses[0])  # For the joiners after it.
        return channel

    async def _host_if_free(self, address: str) -> None:
        """When rank 0 has gone, all members try this. One succeeds, if any is on that host."""
        with suppress(OSError):
            self.hosted = await keep(self._nursery, self._hosting(address), self._stop_hosting)

    async def _host(self) -> Channel | None:
        """Open the rendezvous at the first free address, unless it answers at an earlier one."""
        reasons, addresses = [], self.addresses
        for address in addresses:
            self.addresses = [address]
            try:
                self.hosted = await keep(self._nursery, self._hosting(address), self._stop_hosting)
                return None
            except OSError as error:
                if is_shortage(error):
                    raise
                reasons.append(f"{address} ({error.strerror or error})")
            try:
                if (channel := await self._try([address], GRACE, again=False)) is not None:
                    return channel
            except AuthError:
                if address is addresses[-1]:
                    raise
        raise ConfigError(
            f"{self._name} cannot listen on {', or on '.join(reasons)}, and no rendezvous of its "
            "job answers there. Set NEXUS_TRIO_RENDEZVOUS to a free port on its host."
        )

    @asynccontextmanager
    async def _hosting(self, address: str) -> AsyncIterator[Rendezvous]:
        config, key, run = self._config, self._credentials.key, self._run
        size = config.size or (run and run.previous and len(run.previous.members))
        with self._listening:
            async with open_listeners(address, config) as bound:
                if not size:
                    raise ConfigError("rank 0 founds the world, so it needs NEXUS_TRIO_SIZE")
                async with open_rendezvous(
                    bound,
                    size,
                    key,
                    config.job,
                    config.encrypt,
                    once=True,
                    run=run.number if run else 0,
                    beacons=run is not None,
                    callers=self._callers,
                    trail=Trail(address, config, self._credentials) if run else None,
                ) as rendezvous:
                    yield rendezvous

    async def _try(
        self, addresses: list[str], seconds: float, *, again: bool = True
    ) -> Channel | None:
        """Call for `seconds`. If it calls `again` after a failure, it also sees through a handshake
        that has begun by then: a slow answer is that of a rank whose loop is busy."""
        for scheme in filter(None, (split_scheme(each)[0] for each in addresses)):
            find_transport(scheme, self._config)  # To wait would not bring it.
        refusals: list[str] = []
        scope, handshakes = trio.CancelScope(), TaskCounter()
        # A new rendezvous waits only briefly to hear that the job has gone on to a later run.
        longest_pause = 0.1 if self._run and self._run.previous else 0.5

        @asynccontextmanager
        async def keep_calling(address: str) -> AsyncIterator[Channel]:
            self.troubles.setdefault(address, "no answer")
            pause = 0.005
            async with AsyncExitStack() as stack:
                while True:
                    try:
                        channel = await stack.enter_async_context(self._call(address, handshakes))
                        break
                    except AuthError as error:
                        refusals.append(f"{address}: {error}")
                        scope.deadline = min(scope.deadline, trio.current_time() + _SECOND_OPINION)
                        raise
                    except CHANNEL_ERRORS as error:
                        self.troubles[address] = explain(error)
                        if not again or is_shortage(error):
                            raise
                    await trio.sleep(pause := min(2 * pause, longest_pause))
                yield channel

        async with _while_awake(seconds, scope, handshakes if again else TaskCounter()):
            ways = [way for address in addresses for way in await ways_to(address)]
            try:
                channel = await keep(
                    self._nursery, first_to_open(ways, keep_calling), self._hang_up
                )
            except (AuthError, ConnectionError):
                pass
            else:
                self.troubles.clear()
                return channel
        if refusals:
            raise AuthError(f"{self._name} cannot join at the rendezvous {refusals[0]}")
        return None

    @asynccontextmanager
    async def _call(self, address: str, handshakes: TaskCounter) -> AsyncIterator[Channel]:
        with ungrouped():
            async with connect_to(address, self._config) as (stream, traits):
                with handshakes:
                    yield await self._credentials.authenticate(stream, traits, dialed=True)


@asynccontextmanager
async def _while_awake(
    seconds: float, scope: trio.CancelScope, spared: TaskCounter
) -> AsyncIterator[None]:
    """A time limit that a blocked loop does not use up, since a first call imports a lot. It does
    not strike while a task is in `spared`."""

    async def count() -> None:
        await sleep_awake(seconds, steps=20)
        await spared.wait_for_none()
        scope.cancel()

    with ungrouped(), scope:
        async with trio.open_nursery() as timer:
            timer.start_soon(count)
            yield
            timer.cancel_scope.cancel()
