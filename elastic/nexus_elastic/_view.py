"""The membership as the program sees it, which may be some epochs behind the agreed one."""

from collections.abc import Sequence

from nexus_trio import Communicator, Member, NexusError
from nexus_trio._internal import Cause, Epoch

from ._change import Change, Feed, merge


class View:
    epoch: int
    comm: Communicator
    own_comm: Communicator  # For votes and the state, apart from the program's traffic.

    def __init__(self) -> None:
        self.left = False
        self.feed = Feed()
        self.failures: dict[Member, Cause] = {}  # Since the epoch was adopted.
        self._unpublished: list[Change] = []
        self._unadopted: Change | None = None
        self._untaken: Change | None = None  # Adopted since the last call that returned.

    def note(self, change: Change, causes: Sequence[Cause]) -> None:
        """The agreed membership has changed. There is a cause for each member that has failed."""
        self._unpublished.append(change)
        self._unadopted = merge(self._unadopted, change)
        self.failures.update(zip(change.failed, causes, strict=True))

    def adopt(self, epoch: Epoch) -> None:
        """One that this member has left gives it no new communicator."""
        if epoch.comm is not None:
            self.epoch, self.comm = epoch.number, epoch.comm
            self.own_comm = epoch.comm.subgroup(range(epoch.comm.size), name="nexus_elastic")
        if self._unadopted is not None:
            self._untaken, self._unadopted = merge(self._untaken, self._unadopted), None
        self.failures.clear()
        self.publish(None)

    def take_change(self) -> Change | None:
        change, self._untaken = self._untaken, None
        return change

    def publish(self, error: NexusError | None) -> None:
        """Tell the readers of `changes`. Within a call, that waits until `comm` has changed too."""
        while self._unpublished:
            self.feed = self.feed.publish(self._unpublished.pop(0))
        if error is not None:
            self.feed.end(error)
