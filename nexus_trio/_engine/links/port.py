"""What a link's driver shares with the C executor."""

from typing import TYPE_CHECKING, Protocol, TypeGuard

import attrs

from ..._compiled import native
from ..._transport import Link


class NativeLink(Link, Protocol):
    """A `Link` that is written in C, as `_schedule/link.h` describes.

    One that can lend memory also has ``allocate_shared``, and ``has_lent(head)`` and
    ``revoke(head)`` for the loans of the frames with that head. It is lent nothing until its
    capsule has been asked for. From then on its `release` returns True for a revoked frame.
    """

    def native_capsule(self) -> object: ...


def is_native(link: object) -> TypeGuard[NativeLink]:
    # By the type, since a wrapper that passes attributes on must still see every frame.
    return native is not None and hasattr(type(link), "native_capsule")


@attrs.define
class Port:
    """These are fields of a C struct where the C module is built, so both runners count in them."""

    bytes_sent: int = 0
    bytes_received: int = 0
    heard: bool = False  # True if a frame has come since the watchdog last looked.
    pollable: bool = False
    # True if a caller read this link itself in the last 5 ms. The background reader stays parked
    # while it is true.
    polled: bool = False
    is_unsettled: bool = False  # True if the executor has left work for the reader or the writer.

    def attach(self, capsule: object) -> None:
        """Let the executor use a `NativeLink` or, with None, no link."""


if native is not None and not TYPE_CHECKING:
    Port = native.Port
