"""What start-up needs of a rank's monitor, which lies in a layer above."""

from collections.abc import Callable
from typing import Protocol

from .._security.auth import Credentials
from .messages import RankInfo


class Monitor(Protocol):
    def prepare(self, credentials: Credentials) -> None:
        """For each attempt to meet the others."""

    def listen(self, host: str) -> int | None:
        """Return the port, if it needs one there."""

    def open(self, me: RankInfo, starting: Callable[[], str]) -> None:
        """Begin to answer. `starting` says what start-up waits for."""
