"""Takes the program's task through its calls, by doing what the machine orders."""

from typing import Any

import trio

from nexus_collectives._internal import vote
from nexus_trio import CollectiveAborted, CollectiveTimeout, ConfigError, NexusError
from nexus_trio._internal import Node, cause_of, leaves_of

from ._driver import WORK, Driver
from ._protocol.proposal import Limits
from ._protocol.words import Call, Failure, Order
from ._state import receive_state, restore, send_state
from ._work import Work

_ATTEMPTS = (Order.ATTEMPT, Order.CALL_THE_ROLL, Order.TAKE_STATE)


class Calls(Driver):
    def __init__(
        self, node: Node, *, limits: Limits, state: Any, on_failure: str, levels_founders: bool
    ) -> None:
        super().__init__(node, limits, on_failure, levels_founders=levels_founders)
        self._state = state
        self._givers: dict[int, int] = {}  # By rank: who is to send the state to whom.

    async def enter(self) -> None:
        size, limits = len(self.machine.members), self.machine.info.limits
        if size > limits.max_size:
            raise ConfigError(
                f"the world has formed with {size} members, but max_size is {limits.max_size}. "
                "Start fewer ranks."
            )
        try:
            await self.run(Call.ENTER)
        except Exception:
            if self.error is None:
                await self.leave()  # A joiner that cannot get the state must harm no member.
            raise
        if self.has_stale_founders:  # They get the state now, and so begin with the others.
            await self.run(Call.STEP_WITHOUT_ADMITTING, "open_elastic_world()")

    async def leave(self) -> None:
        await self.run(Call.END)

    @trio.lowlevel.enable_ki_protection
    async def run(self, call: Call, signature: str = "", work: Work[Any] | None = None) -> None:
        machine = self.machine
        self.node.check_open()
        if machine.call is not None:
            raise trio.BusyResourceError(
                "another step, boundary or recover of this world is running"
            )
        machine.begin(call)
        abandoned = machine.counts.abandoned
        failure: Exception | None = None  # Of the last attempt.
        try:
            if call is Call.RECOVER:
                await trio.lowlevel.checkpoint()
            while True:
                events, order = self.events, machine.next_order()
                if machine.outbox:
                    self.act()
                if order in _ATTEMPTS:
                    failure = await self._attempt(order, signature, work)
                elif order is Order.WAIT:
                    await self._wait_for_more_than(events)
                elif order is Order.ADOPT:
                    self._adopt()
                else:
                    break
        except BaseException:
            self.unwinding = object()
            WORK.set(self.unwinding)
            self.tell(machine.abandon)
            raise
        finally:
            if machine.counts.abandoned > abandoned and call is not Call.ENTER:
                self.node.set_calls_apart(machine.counts.abandoned)
            self.view.publish(self.error)
        if order is Order.RETURN:
            return
        if order is Order.LEAVE:
            await self._cancel_block()
        raise self._error(order, failure)

    async def _wait_for_more_than(self, events: int) -> None:
        await self.node.wait(lambda: self.events > events, self.reasons.awaited)

    def _adopt(self) -> None:
        self.view.adopt(self.epoch)
        self.node.set_calls_apart(0)
        if self.epoch.comm is not None:
            self.node.retire(self.epoch.number)
            rank = self.machine.members.index
            self._givers = {rank(taker): rank(id_) for taker, id_ in self.machine.givers().items()}

    async def _cancel_block(self) -> None:
        self.view.left = True
        await self.node.finish_remote_calls()
        self.node.cancel()
        await trio.lowlevel.checkpoint()

    def _error(self, order: Order, failure: Exception | None) -> Exception:
        """The attempt's own error says more than the machine can."""
        leaves = list(leaves_of(failure)) if failure else []
        if order is Order.RAISE_ABORTED:
            own = (each for each in leaves if isinstance(each, CollectiveAborted))
            return next(own, None) or self.reasons.aborted()
        if order is Order.RAISE_DEADLOCK:
            late = (each for each in leaves if isinstance(each, CollectiveTimeout))
            return next(late, None) or self.reasons.deadlock()
        if order is Order.RAISE_MEMBER_FAILED:
            return self.reasons.member_failed(self.view.failures, self.view.comm.members)
        if order is Order.LEAVE:  # And the call is shielded from the block's cancellation.
            return trio.ClosedResourceError("this member has left its world")
        assert self.error is not None
        return self.error.with_traceback(None)

    # Attempts

    async def _attempt(
        self, order: Order, signature: str, work: Work[Any] | None
    ) -> Exception | None:
        """Raise what is the program's own, and return any other error."""
        if work is not None:
            work.undo()  # Before the state can go to a joiner.
        self.node.set_calls_apart(0)
        self.scope = scope = trio.CancelScope()
        token = WORK.set(scope)
        try:
            with scope:
                if order is Order.TAKE_STATE:
                    news = await self._take_state()
                elif order is Order.CALL_THE_ROLL:
                    news = await self._work_and_vote(f"the start of {signature}", None)
                else:
                    news = await self._work_and_vote(signature, work)
                self.machine.on_passed(news)
                return None
            self.machine.on_failed(Failure.INTERRUPTED)
            return None
        except Exception as error:
            if not self._report(error):
                raise
            return error
        finally:
            WORK.reset(token)

    async def _take_state(self) -> bool:
        saved = await receive_state(self.view.own_comm, self._givers[self.view.comm.rank])
        if not self.scope.cancel_called:
            restore(self._state, saved)
        return False

    async def _work_and_vote(self, signature: str, work: Work[Any] | None) -> bool:
        comm, callers = self.view.own_comm, self.node.callers
        while self._givers:
            taker, giver = self._givers.popitem()
            if giver == comm.rank:
                await send_state(comm, self._state, taker)
        if work is not None:
            await work.run(self.view.comm)
        if callers.is_due():
            await callers.linger()
        return await vote(comm, signature, self.machine.cast_vote())

    def _report(self, error: Exception) -> bool:
        """Tell the machine how the attempt has failed, unless the program itself has raised."""
        members = {member.id for member in self.view.comm.members}
        failure, missing = Failure.INTERRUPTED, set[int]()
        for leaf in leaves_of(error):
            cause = cause_of(leaf)
            if self.scope.cancel_called and isinstance(leaf, NexusError):
                continue
            if isinstance(leaf, CollectiveAborted):
                failure = Failure.ABORTED
            elif cause is None or not members.issuperset(cause.members):
                return False
            elif cause.kind == "timeout" and not self.aborts:
                missing.update(cause.members or members - {self.machine.me})
            elif not (cause.is_fatal or cause.kind == "left"):
                return False
        self.machine.on_failed(failure)
        if missing:
            self.machine.on_overdue(missing)
        return True
