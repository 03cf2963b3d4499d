"""`open_elastic_world`, and the calls through which a program meets changes of membership."""

import math
import operator
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any, Literal, TypeVar

import trio

from nexus_trio import (
    CollectiveAborted,
    Communicator,
    Config,
    ConfigError,
    Member,
    NexusError,
    PeerFailed,
    QuorumLost,
)
from nexus_trio.lowlevel import Epoch, Node, open_node

from ._change import Change, Feed, Reader, merge
from ._decree import Limits
from ._membership import Attempt, Membership
from ._state import check_state, receive_state, restore, send_state
from ._vote import vote

T = TypeVar("T")

MAX_SIZE = 1024  # The roster travels in one frame.

_POLICIES = ("recover", "manual", "abort")


@asynccontextmanager
async def open_elastic_world(
    state: Any = None,
    *,
    min_size: int = 1,
    max_size: int | None = None,
    on_failure: Literal["recover", "manual", "abort"] = "recover",
    config: Config | None = None,
) -> AsyncIterator["ElasticWorld"]:
    """Found a world whose members may change, or join it if it has formed.

    A block that ends well leaves the world, once the others have come to a step, a boundary or
    their own end. An exception that leaves the block comes out as itself, and to the others this
    member has failed.

    Args:
        state: What a joiner needs: a dict, or an object with ``state_dict`` and
            ``load_state_dict``. A joiner's is filled in before its block begins.
        min_size: With fewer members, steps wait up to `Config.timeout` for joiners.
        max_size: With this many, joiners wait.
        on_failure: When a member fails, ``"recover"`` runs the step again. With ``"manual"``, calls
            raise `PeerFailed` until `recover` is called. ``"abort"`` is as in `open_world`.
    """
    if on_failure not in _POLICIES:
        raise ValueError(f"on_failure must be 'recover', 'manual' or 'abort', not {on_failure!r}")
    limits = _limits(min_size, max_size)
    check_state(state)
    observe = partial(_Observer, limits=limits, state=state, manual=on_failure == "manual")
    async with open_node(observe, config, aborts=on_failure == "abort") as observer:
        world = observer.world
        try:
            await world._enter()
            yield world
        finally:
            world._feed.end(None)


def _limits(min_size: int, max_size: int | None) -> Limits:
    try:
        limits = Limits(
            *map(operator.index, (min_size, MAX_SIZE if max_size is None else max_size))
        )
    except TypeError:
        raise TypeError("min_size and max_size must be integers") from None
    if not 1 <= limits.min_size <= limits.max_size <= MAX_SIZE:
        raise ValueError(
            f"sizes must be 1 <= min_size <= max_size <= {MAX_SIZE}, but min_size is {min_size} "
            f"and max_size is {max_size}"
        )
    return limits


class _Observer(Membership):
    def __init__(self, node: Node, *, limits: Limits, state: Any, manual: bool) -> None:
        super().__init__(node, limits)
        self.world = ElasticWorld(self, state, manual)

    async def leave(self) -> None:
        await self.world._leave()


class ElasticWorld:
    """One member's view of its world. The view moves on only at the start of a call.

    Attributes:
        comm: The communicator of all members. It is closed when the next one takes its place.
        epoch: The number of that membership, which is 0 for the founders'.
        address: What a joiner can take for its `Config.rendezvous`, while this member lives.
        left: Whether this member has left on request.
    """

    comm: Communicator
    epoch: int

    def __init__(self, membership: Membership, state: Any, manual: bool) -> None:
        self.address = membership.node.address
        self.left = False
        self._membership = membership
        self._node = membership.node
        self._state = state
        self._manual = manual
        self._view: Epoch | None = None
        self._own_comm: Communicator  # For votes and the state, apart from the program's traffic.
        self._orphans: list[int] = []  # The ranks to which this member owes the state.
        self._change: Change | None = None  # Since the last call that returned.
        self._feed = Feed()
        self._published = 0  # How many of the membership's changes are in the feed.
        self._error_is_known = False
        membership.on_change = self._publish_unless_calling

    def __repr__(self) -> str:
        return f"<elastic world: epoch {self.epoch}, rank {self.comm.rank} of {self.comm.size}>"

    @trio.lowlevel.enable_ki_protection
    async def step(self, fn: Callable[..., Awaitable[T]], *args: Any, admit: bool = True) -> T:
        """Return ``await fn(comm, *args)``, on all surviving members or on none.

        If a member fails, `fn` is cancelled and runs again among the rest. So it must change
        neither the state nor its own inputs. Any other exception propagates, a cancellation too.
        If this member then goes on, the step raises `CollectiveAborted` on the others.

        Args:
            admit: Whether waiting joins and leaves take effect first. Pass False where the state
                is not yet up to date, as in the later steps of one iteration.
        """
        if not callable(fn):
            raise TypeError(f"fn must be an async function, not {type(fn).__name__}")
        results: list[T] = []

        @trio.lowlevel.disable_ki_protection
        async def work() -> None:
            results[:] = [await fn(self.comm, *args)]

        await self._call(f"step({_name(fn)}, admit={bool(admit)})", work, admit)
        return results[0]

    async def boundary(self) -> Change | None:
        """A barrier at which all waiting joins and leaves take effect.

        Returns how the membership has changed since the last call returned, or None if it has not.
        """
        return await self._call("boundary()", None, True)

    async def recover(self) -> Change | None:
        """Go over to the membership without those who have failed, and return the change.

        It waits only for the survivors' agreement, and returns None if no failure is known.
        """
        membership = self._begin()
        try:
            await trio.lowlevel.checkpoint()
            while not self._node.is_whole() or membership.has_taken_part:
                await self._agree()
            await self._adopt()
            change, self._change = self._change, None
            return change
        finally:
            self._end()

    def request_leave(self, member: Member | int | None = None) -> None:
        """Ask that a member, or a rank of `comm`, leave. By default it is this one.

        The members learn of it in the next vote, and it takes effect as the call after that
        begins, or within a `boundary`. There the leaver's block is cancelled.
        """
        with suppress(trio.ClosedResourceError):  # A signal may come just after the block's end.
            self._node.check_open()
        members = self.comm.members
        if member is None:
            member = self._node.me
        elif not isinstance(member, Member):
            if (rank := operator.index(member)) not in range(len(members)):
                raise ValueError(f"a rank must be from 0 to {len(members) - 1}, but is {rank}")
            member = members[rank]
        elif member not in members:
            raise ValueError(f"{member} is not a member of this world")
        if member in self._membership.epoch.members:
            self._membership.leavers.add(member.id)
            self._node.notify()

    def changes(self) -> AsyncIterator[Change]:
        """Each change from now until the block ends. Raises `QuorumLost` and `Evicted` too."""
        return Reader(self._feed)

    # A call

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
        self._publish_unless_calling()

    def _check(self) -> None:
        membership = self._membership
        if membership.behind and membership.error is None and not membership.done:
            membership.give_up(error := membership.evicted())
            self._node.withdraw(error)
        if membership.error is not None:
            self._error_is_known = True
            raise membership.error.with_traceback(None)
        self._node.check_open()

    @trio.lowlevel.enable_ki_protection
    async def _call(
        self, signature: str, work: Callable[[], Awaitable[None]] | None, admit: bool
    ) -> Change | None:
        membership = self._begin()

        async def run(attempt: Attempt) -> None:
            await self._hand_on_state()
            if work is not None:
                await work()
            attempt.voted = True
            news = await vote(self._own_comm, signature, membership.has_news())
            if not attempt.scope.cancel_called:
                membership.commit(attempt, news)

        try:
            while (refusal := await self._settle(signature, admit)) is None:
                attempt = await self._attempt(run)
                # A boundary votes again after a change, since that is a joiner's first vote.
                if attempt.committed and (work is not None or not attempt.news):
                    change, self._change = self._change, None
                    return change
        except BaseException:
            membership.abandon()
            raise
        finally:
            self._end()
        raise refusal

    async def _hand_on_state(self) -> None:
        while self._orphans:
            await send_state(self._own_comm, self._state, self._orphans.pop())

    async def _call_the_roll(self, signature: str, attempt: Attempt) -> None:
        """Before any join or leave, see that all are in the same call and have the state."""
        await self._hand_on_state()
        await vote(self._own_comm, f"the start of {signature}", False)
        attempt.committed = not attempt.scope.cancel_called

    async def _attempt(self, run: Callable[[Attempt], Awaitable[None]]) -> Attempt:
        """Return when `run` has committed, or else when the next epoch has begun."""
        membership, view = self._membership, self._view
        attempt = membership.attempt = Attempt()
        aborted: Exception | None = None
        try:
            try:
                with attempt.scope:
                    await run(attempt)
            except Exception as error:
                interrupted = attempt.scope.cancel_called and isinstance(error, NexusError)
                if not (interrupted or self._node.is_loss(error, self.comm.members)):
                    if not _is_abort(error):
                        raise
                    aborted = error  # The member that gave up may be about to exit.
            if not attempt.committed and membership.epoch is view:
                await self._agree()
            if aborted and not attempt.committed and membership.epoch.members == self.comm.members:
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
                    await self._adopt()
                elif membership.is_asked or membership.has_abandoned:
                    await self._agree()
                elif (refusal := self._refusal()) is not None:
                    return refusal
                elif (membership.due or membership.is_short) and gathered is not membership.epoch:
                    gathered = membership.epoch
                    await self._adopt()
                    await self._attempt(partial(self._call_the_roll, signature))
                elif admit and membership.due:
                    await self._agree()
                elif admit and membership.is_short:
                    deadline = min(deadline, trio.current_time() + self._node.config.timeout)
                    await self._wait_for_joiners(deadline)
                else:
                    if membership.epoch is not self._view:
                        await self._adopt()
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
        members = self.comm.members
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

    # The view

    async def _adopt(self) -> None:
        """Make the latest epoch the program's. It only waits for a leaver's cancellation."""
        membership, epoch = self._membership, self._membership.epoch
        if epoch.comm is not None and epoch is not self._view:
            self._view, self.comm, self.epoch = epoch, epoch.comm, epoch.number
            self._node.retire(epoch.number)
            self._own_comm = epoch.comm.subgroup(range(epoch.comm.size), name="nexus_elastic")
            self._orphans = [
                rank for rank, giver in self._givers().items() if giver == self.comm.rank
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
            self._node.cancel()
            await trio.lowlevel.checkpoint()
            raise trio.ClosedResourceError("this member has left its world")  # It is shielded.

    def _givers(self) -> dict[int, int]:
        """The rank that sends the state, for each that lacks it."""
        stateless = self._membership.terms.stateless
        lacks = [member.id in stateless for member in self.comm.members]
        holders = [rank for rank, lacking in enumerate(lacks) if not lacking]
        takers = [rank for rank, lacking in enumerate(lacks) if lacking]
        return {taker: holders[index % len(holders)] for index, taker in enumerate(takers)}

    def _publish(self) -> None:
        changes = self._membership.changes
        for change in changes[self._published :]:
            self._feed = self._feed.publish(change)
        self._published = len(changes)

    def _publish_unless_calling(self) -> None:
        """Within a call, readers hear of a change when `comm` has changed with it."""
        if not self._membership.calling:
            self._publish()
            if self._membership.error is not None:
                self._feed.end(self._membership.error)

    # The block

    @trio.lowlevel.enable_ki_protection
    async def _enter(self) -> None:
        membership = self._membership
        if len(membership.epoch.members) > membership.terms.limits.max_size:
            raise ConfigError(
                f"the world has formed with {len(membership.epoch.members)} members, but max_size "
                f"is {membership.terms.limits.max_size}. Start fewer ranks."
            )

        async def receive(attempt: Attempt) -> None:
            saved = await receive_state(self._own_comm, self._givers()[self.comm.rank])
            if not attempt.scope.cancel_called:  # Or else it has reported that it has none.
                if saved is not None:
                    restore(self._state, saved)
                attempt.committed = membership.has_state = True

        while True:
            self._check()
            await self._adopt()
            if membership.has_state:
                return
            await (self._agree() if membership.has_taken_part else self._attempt(receive))

    @trio.lowlevel.enable_ki_protection
    async def _leave(self) -> None:
        membership = self._membership
        membership.done = True
        while membership.is_member and not self._error_is_known:
            self._check()
            await self._agree()


def _is_abort(error: Exception) -> bool:
    return ExceptionGroup("", [error]).split(CollectiveAborted)[1] is None


def _name(fn: Callable[..., object]) -> str:
    while isinstance(fn, partial):
        fn = fn.func
    return str(getattr(fn, "__name__", type(fn).__name__))[:200]
