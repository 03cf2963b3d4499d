"""Takes the program's task through a step, a boundary or a recovery, and into and out of its block.

A call first *settles*: it waits until no agreement is due, and adopts the latest epoch. Then it
makes *attempts*, each of which ends in a vote, until one has committed.
"""

import math
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import trio

from nexus_trio import CollectiveAborted, ConfigError, NexusError, PeerFailed, QuorumLost
from nexus_trio.lowlevel import Epoch

from ._change import Change
from ._membership import Attempt, Membership
from ._state import receive_state, restore, send_state
from ._view import View
from ._vote import vote


class Steps:
    def __init__(self, membership: Membership, state: Any, *, manual: bool) -> None:
        self.view = View(membership)
        self._membership = membership
        self._node = membership.node
        self._state = state
        self._manual = manual
        self._error_is_known = False

    @trio.lowlevel.enable_ki_protection
    async def call(
        self,
        signature: str,
        work: Callable[[], Awaitable[None]] | None,
        admit: bool,
        undo: Callable[[], None] = lambda: None,
    ) -> Change | None:
        membership = self._begin()

        async def run(attempt: Attempt) -> None:
            await self._hand_on_state()
            if work is not None:
                await work()
            attempt.voted = True
            news = await vote(self.view.own_comm, signature, membership.has_news())
            if not attempt.scope.cancel_called:
                membership.commit(attempt, news)

        try:
            while (refusal := await self._settle(signature, admit)) is None:
                attempt = await self._attempt(run)
                # A boundary votes again after a change, since that is a joiner's first vote.
                if attempt.committed and (work is not None or not attempt.news):
                    return self.view.take_change()
                undo()  # Before the state can go to a joiner.
        except BaseException:
            membership.abandon()
            raise
        finally:
            self._end()
        raise refusal

    async def recover(self) -> Change | None:
        membership = self._begin()
        try:
            await trio.lowlevel.checkpoint()
            while not self._node.is_whole() or membership.has_taken_part:
                await self._agree()
            await self.view.adopt()
            return self.view.take_change()
        finally:
            self._end()

    def _begin(self) -> Membership:
        membership = self._membership
        self._check()
        if membership.calling:
            raise trio.BusyResourceError(
                "another step, boundary or recover of this world is running"
            )
        membership.calling = True
        return membership

    def _end(self) -> None:
        self._membership.calling = False
        self.view.publish_unless_calling()

    def _check(self) -> None:
        membership = self._membership
        if membership.behind and membership.error is None and not membership.done:
            membership.give_up(error := membership.evicted())
            self._node.withdraw(error)
        if membership.error is not None:
            self._error_is_known = True
            raise membership.error.with_traceback(None)
        self._node.check_open()

    async def _hand_on_state(self) -> None:
        while self.view.orphans:
            await send_state(self.view.own_comm, self._state, self.view.orphans.pop())

    async def _call_the_roll(self, signature: str, attempt: Attempt) -> None:
        """Before any join or leave, see that all are in the same call and have the state."""
        await self._hand_on_state()
        await vote(self.view.own_comm, f"the start of {signature}", False)
        attempt.committed = not attempt.scope.cancel_called

    async def _attempt(self, run: Callable[[Attempt], Awaitable[None]]) -> Attempt:
        """Return when `run` has committed, or else when the next epoch has begun."""
        membership, epoch = self._membership, self.view.epoch
        attempt = membership.attempt = Attempt()
        aborted: Exception | None = None
        try:
            try:
                with attempt.scope:
                    await run(attempt)
            except Exception as error:
                interrupted = attempt.scope.cancel_called and isinstance(error, NexusError)
                if not (interrupted or self._node.is_loss(error, self.view.comm.members)):
                    if not _is_abort(error):
                        raise
                    aborted = error  # The member that gave up may be about to exit.
            if not attempt.committed and membership.epoch is epoch:
                await self._agree()
            unchanged = membership.epoch.members == self.view.comm.members
            if aborted and not attempt.committed and unchanged:
                raise aborted
        except BaseException:
            membership.behind = membership.behind or attempt.committed
            raise
        finally:
            membership.attempt = None
        return attempt

    async def _agree(self) -> None:
        membership, epoch = self._membership, self._membership.epoch
        membership.take_part()
        await self._node.wait(
            lambda: membership.epoch is not epoch or membership.error, membership.awaited
        )
        if membership.epoch is epoch:
            self._check()

    async def _settle(self, signature: str, admit: bool) -> NexusError | None:
        """Wait until the membership stands, and take it on. Return why the call may not be made."""
        membership, deadline = self._membership, math.inf
        gathered: Epoch | None = None
        membership.admitting = admit
        try:
            while True:
                if membership.error or membership.behind:
                    self._check()
                if not membership.is_member:
                    await self.view.adopt()
                elif membership.is_asked or membership.has_abandoned:
                    await self._agree()
                elif (refusal := self._refusal()) is not None:
                    return refusal
                elif (membership.due or membership.is_short) and gathered is not membership.epoch:
                    gathered = membership.epoch
                    await self.view.adopt()
                    await self._attempt(partial(self._call_the_roll, signature))
                elif admit and membership.due:
                    await self._agree()
                elif admit and membership.is_short:
                    deadline = min(deadline, trio.current_time() + self._node.config.timeout)
                    await self._wait_for_joiners(deadline)
                else:
                    if membership.epoch is not self.view.epoch:
                        await self.view.adopt()
                    return None
        finally:
            membership.admitting = False

    def _refusal(self) -> NexusError | None:
        membership = self._membership
        if membership.tally.abandoned < membership.terms.tally.abandoned:
            membership.abandon()
            return CollectiveAborted(
                f"the step failed on {self._node.name}: another member left it with an exception"
            )
        if not (self._manual and membership.changes):
            return None
        failed = [member for change in membership.changes for member in change.failed]
        if not failed:
            return None
        losses = [membership.losses[each.id] for each in failed if each.id in membership.losses]
        members = self.view.comm.members
        return PeerFailed(
            f"the step failed on {self._node.name}, which must call world.recover(): "
            + "\n".join(loss.text for loss in losses),
            ranks=[members.index(each) for each in failed if each in members],
            members=failed,
            kind="exited" if not losses or losses[0].exited else losses[0].kind,
        )

    async def _wait_for_joiners(self, deadline: float) -> None:
        membership, epoch = self._membership, self._membership.epoch
        need = f"{len(epoch.members)} member(s), and min_size is {membership.terms.limits.min_size}"

        def is_time() -> object:
            changed = membership.epoch is not epoch or membership.error
            return changed or membership.is_asked or membership.has_news()

        with trio.move_on_at(deadline):
            await self._node.wait(is_time, lambda: f"a world that has {need}, for joiners")
        if not is_time():
            text = f"its world has {need}. Too few have joined in {self._node.config.timeout:g} s."
            membership.give_up(QuorumLost(f"{self._node.name} cannot go on: {text}"))
        elif membership.epoch is epoch:
            await self._agree()

    # The block

    @trio.lowlevel.enable_ki_protection
    async def enter(self) -> None:
        membership = self._membership
        if len(membership.epoch.members) > membership.terms.limits.max_size:
            raise ConfigError(
                f"the world has formed with {len(membership.epoch.members)} members, but max_size "
                f"is {membership.terms.limits.max_size}. Start fewer ranks."
            )

        async def receive(attempt: Attempt) -> None:
            saved = await receive_state(self.view.own_comm, self.view.givers()[self.view.comm.rank])
            if not attempt.scope.cancel_called:  # Or else it has reported that it has none.
                restore(self._state, saved)
                attempt.committed = membership.has_state = True

        while True:
            self._check()
            await self.view.adopt()
            if membership.has_state:
                return
            await (self._agree() if membership.has_taken_part else self._attempt(receive))

    @trio.lowlevel.enable_ki_protection
    async def leave(self) -> None:
        membership = self._membership
        membership.done = True
        while membership.is_member and not self._error_is_known:
            self._check()
            await self._agree()


def _is_abort(error: Exception) -> bool:
    return ExceptionGroup("", [error]).split(CollectiveAborted)[1] is None
