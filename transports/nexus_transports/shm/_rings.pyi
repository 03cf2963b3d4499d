import mmap

FIRST_SLOT: int
SEGMENT_SIZE: int
SLOTS_PER_LINK: int

class Slots:
    links: int
    def __init__(self, memory: mmap.mmap, /) -> None: ...
    def set_arena(self, memory: mmap.mmap, offset_in_file: int, /) -> None: ...

class Rings:
    backlog: bool
    def __init__(
        self, memory: mmap.mmap, side: int, pool: Slots, their_pool: mmap.mmap, bell: int, /
    ) -> None: ...
    def send(self, head: bytes, payload: memoryview, /) -> bool: ...
    def writable(self) -> bool: ...
    def peek(self) -> tuple[bytes, memoryview] | None: ...
    def release(self) -> bool:
        """Return whether the payload was a loan that its sender has revoked."""
    def capsule(self) -> object: ...
    def take_loans(self) -> None:
        """Let the peer lend its shared arrays from now on."""
    def has_lent(self, head: bytes, /) -> bool: ...
    def revoke(self, head: bytes, /) -> None:
        """Take back the loans of the frames with this head."""
    def ask_for_room(self) -> bool:
        """Have the bell rung when the peer next reads. Return whether there is room already."""
    def ask_for_data(self) -> bool:
        """Have the bell rung when the peer next writes. Return whether there is data already."""
    def close(self, peer_closed: bool, /) -> int:
        """Return how many slots stay taken, since a peer that is still there may yet read them."""
