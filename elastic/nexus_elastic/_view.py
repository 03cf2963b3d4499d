"""The membership as the program sees it, which may be some epochs behind the agreed one."""

import trio

from nexus_trio import Communicator
from nexus_trio.lowlevel import Epoch

from ._change import Change, Feed, merge
from ._membership import Membership


class View:
    comm: Communicator
    own_comm: Communicator  # For votes and the state, apart from the program's traffic.

    def __init__(self, membership: Membership) -> None:
        self.epoch: Epoch | None = None
        self.left = False
        self.orphans: list[int] = []  # The ranks to which this member owes the state.
        self.feed = Feed()
        self._membership = membership
        self._change: Change | None = None  # Since the last call that returned.
        self._published = 0  # How many of the membership's changes are in the feed.
        membership.on_change = self.publish_unless_calling

    def take_change(self) -> Change | None:
        change, self._change = self._change, None
        return change

    async def adopt(self) -> None:
        """Make the latest epoch the program's. It only waits for a leaver's cancellation."""
        membership, epoch = self._membership, self._membership.epoch
        if epoch.comm is not None and epoch is not self.epoch:
            self.epoch, self.comm = epoch, epoch.comm
            membership.node.retire(epoch.number)
            self.own_comm = epoch.comm.subgroup(range(epoch.comm.size), name="nexus_elastic")
            self.orphans = [
                rank for rank, giver in self.givers().items() if giver == self.comm.rank
            ]
        self._publish()
        for change in membership.changes:
            self._change = merge(self._change, change)
            for member in change.failed:
                membership.losses.pop(member.id, None)
        membership.changes.clear()
        self._published = 0
        if epoch.comm is None:
            self.left = True
            membership.node.cancel()
            await trio.lowlevel.checkpoint()
            raise trio.ClosedResourceError("this member has left its world")  # It is shielded.

    def givers(self) -> dict[int, int]:
        """The rank that sends the state, for each that lacks it."""
        stateless = self._membership.terms.stateless
        lacks = [member.id in stateless for member in self.comm.members]
        holders = [rank for rank, lacking in enumerate(lacks) if not lacking]
        takers = [rank for rank, lacking in enumerate(lacks) if lacking]
        return {taker: holders[index % len(holders)] for index, taker in enumerate(takers)}

    def _publish(self) -> None:
        changes = self._membership.changes
        for change in changes[self._published :]:
            self.feed = self.feed.publish(change)
        self._published = len(changes)

    def publish_unless_calling(self) -> None:
        """Within a call, readers hear of a change when `comm` has changed with it."""
        if not self._membership.calling:
            self._publish()
            if self._membership.error is not None:
                self.feed.end(self._membership.error)
