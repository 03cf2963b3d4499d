"""What start-up hands to the engine for each peer, and the notice that ends it."""

import attrs
import msgspec
import trio

from .._channel import Channel
from .._member import Member
from .._transport import DeviceLink, Link
from .causes import Cause


@attrs.frozen
class Profile:
    """What the engine needs to know about a rank."""

    member: Member
    machine: str  # Equal for ranks that can share memory and local sockets.
    max_unread: int
    stall_timeout: float
    offers_shm: bool = False


@attrs.frozen
class Connection:
    profile: Profile
    transport: str
    link: Link
    lifeline: Channel
    released: trio.Event  # The engine sets this to have them all closed.
    device_link: DeviceLink | None = None
    # Whether this host's kernel alone carries the lifeline, so that nothing else can close it.
    is_local: bool = False
    # Whether they are TCP connections, which a proxy on the way may close when they are idle.
    link_is_tcp: bool = False
    lifeline_is_tcp: bool = False


class Ping(msgspec.Struct, tag=True):
    """It only keeps a lifeline from being idle."""


class CloseNotice(msgspec.Struct, tag=True):
    """The last message on a lifeline. With neither field, the world has ended well."""

    raised: Cause | None = None  # The exception that left the sender's block.
    because: Cause | None = None  # The failure elsewhere that led to it, or to giving the peer up.
