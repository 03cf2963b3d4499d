"""Lets the executor use a link that is written in Python. `_schedule/adapter.c` does the work."""

from ..._compiled import native
from ..._transport import Link


class AdaptedLink:
    """A `NativeLink` on another link, which must take any frame while it has no backlog.

    That link's `peek` must also wake its own `wait_readable`, and return the same frame until that
    is released.
    """

    def __init__(self, link: Link) -> None:
        adapter = self._adapter = native.Adapter(link)
        self.polled = link.polled
        self.send, self.writable, self.close = adapter.send, adapter.writable, adapter.close
        self.peek, self.release = adapter.peek, adapter.release
        self.wait_readable, self.wait_writable = link.wait_readable, link.wait_writable

    @property
    def backlog(self) -> bool:
        return self._adapter.backlog  # type: ignore[no-any-return]

    def native_capsule(self) -> object:
        return self._adapter.capsule()
