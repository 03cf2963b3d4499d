"""A client's way to a world: it asks who the members are, and links to those that it calls."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import msgspec
import trio

from .._channel import CHANNEL_ERRORS
from .._config.registry import load_transports
from .._config.settings import Config
from .._engine.connection import Connection
from .._errors import AuthError, CollectiveTimeout, PeerFailed, TransportUnavailable
from .._member import name_member
from .._security.auth import ANYONE, Credentials
from .._security.key import cluster_key
from .._site import SITE
from .advertised import hosts_of
from .descriptors import raise_limit
from .dialing import first_to_open, keep_trying
from .endpoints import connect_to
from .join import rank_info
from .mesh import Declined, Mesh
from .messages import Locate, Located, RankInfo

_PAUSE = 0.05  # Before it asks again.


class Outside:
    """The tasks of its links run in `nursery`, until they are released. `members` are as last
    heard. Several tasks may call its methods at once."""

    def __init__(self, nursery: trio.Nursery, config: Config) -> None:
        raise_limit()
        assert config.rendezvous is not None
        self.members: list[RankInfo] = []
        self._config = config
        self._homes = config.rendezvous.split(",")
        self._credentials = Credentials(cluster_key(config), config.job, config.encrypt)
        self._transports = load_transports(config)
        self._nursery = nursery
        self._turn = trio.Lock()
        info = rank_info(config, self._credentials.token, {}, None)
        self.me = msgspec.structs.replace(info, id=SITE.get().new_member_id(), is_client=True)

    async def find_world(self) -> None:
        """The job may be starting just now. If its rendezvous says so, it gets longer for that."""
        began, config = trio.current_time(), self._config
        while True:
            try:
                if await self.refresh():
                    return
                if trio.current_time() > began + config.timeout:
                    raise CollectiveTimeout(
                        f"no world has formed at {config.rendezvous} in {config.timeout:g} s. A "
                        "fixed world of one is found only at its NEXUS_TRIO_LISTEN port."
                    )
            except PeerFailed:
                if trio.current_time() > began + config.unreachable_timeout:
                    raise
            await trio.sleep(_PAUSE)

    async def refresh(self) -> bool:
        """Return whether a world has formed. Raises `PeerFailed` if nobody answers, or `AuthError`.

        A member has the last word, since a rendezvous may still list some that have gone.
        """
        async with self._turn:
            with suppress(PeerFailed):
                if self.members and await self._ask_members(self.members):
                    return True
            listed = await self._ask(dict.fromkeys(self._homes, ANYONE))
            has_formed = bool(listed) and all(each.id >= 0 for each in listed)
            return has_formed and await self._ask_members(listed)

    async def _ask_members(self, known: list[RankInfo]) -> bool:
        tokens = {
            f"{name}://{address}": info.token
            for info in known
            for name, transport in self._transports.items()
            if not transport.traits.device
            and (info.machine == self.me.machine or not transport.traits.same_host)
            for address in info.addresses.get(name, ())
        }
        if found := await self._ask(tokens):
            self.members = found
        return bool(found)

    async def _ask(self, tokens: dict[str, bytes]) -> list[RankInfo]:
        """Whichever address answers first, of those that have the process with that token."""

        @asynccontextmanager
        async def ask(address: str) -> AsyncIterator[Located]:
            with trio.fail_after(self._config.unreachable_timeout) as limit:
                async with connect_to(address, self._config) as (stream, traits):
                    limit.relative_deadline = self._config.stall_timeout  # It may be computing.
                    channel = await self._credentials.authenticate(
                        stream, traits, dialed=True, wanted=tokens[address]
                    )
                    await channel.send(Locate())
                    located: Located = await channel.receive(Located)
            yield located

        try:
            async with first_to_open(list(tokens), lambda each: keep_trying(ask, each)) as located:
                return located.infos
        except AuthError:
            raise
        except CHANNEL_ERRORS as error:
            why = str(error) or "they offer none of this client's transports"
            text = f"no member of the world at {self._config.rendezvous} answers: {why}"
            raise PeerFailed(text, kind="unreachable") from None

    async def link(self, info: RankInfo) -> Connection:
        """Raises `PeerFailed`. Each link has a mesh of its own, and so no id can be in use."""
        mesh = Mesh(self._nursery, self._config, self._credentials, None, elastic=True)
        mesh.hosts = hosts_of(self.members)
        mesh.introduce(msgspec.structs.replace(self.me, id=SITE.get().new_member_id()))
        member = info.profile.member
        try:
            with trio.fail_after(self._config.stall_timeout):
                await mesh.dial(info)
        except (TransportUnavailable, Declined, trio.TooSlowError) as error:
            text = f"{name_member(member)} cannot be reached: {str(error) or 'it does not answer'}"
            raise PeerFailed(text, members=[member], kind="unreachable") from None
        return mesh.connections.receive_nowait()
