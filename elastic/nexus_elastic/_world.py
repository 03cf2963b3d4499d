"""`open_elastic_world`, and the calls through which a program meets changes of membership."""

import operator
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any, Literal, TypeVar

import trio

from nexus_trio import Communicator, Config, Member
from nexus_trio._internal import open_node

from ._calls import Calls
from ._change import Change, Reader
from ._protocol.proposal import Limits
from ._protocol.words import Call
from ._rollback import Rollback
from ._state import check_state
from ._work import Runner, Work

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
    run: int | None = None,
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
        run: Which of the job's elastic worlds this is, counted from 0. A process joins no other.
            By default it is the one after the last that this process has been through.
    """
    if on_failure not in _POLICIES:
        raise ValueError(f"on_failure must be 'recover', 'manual' or 'abort', not {on_failure!r}")
    key = [object() if state is None else state]
    limits = make_limits(min_size, max_size)
    async with open_run(state, limits, on_failure, config, run, key, is_plain=False) as world:
        yield world


@asynccontextmanager
async def open_run(
    state: Any,
    limits: Limits,
    on_failure: str,
    config: Config | None,
    run: int | None,
    retry_key: Sequence[object],
    *,
    is_plain: bool,
) -> AsyncIterator["ElasticWorld"]:
    """A plain world takes back no attempt, and leaves its founders' states as they are. That is for
    training, which sees to both itself, and goes on during its steps."""
    check_state(state)
    levels = state is not None and not is_plain
    drive = partial(
        Calls, limits=limits, state=state, on_failure=on_failure, levels_founders=levels
    )
    aborts = on_failure == "abort"
    async with open_node(drive, config, aborts=aborts, run=run, retry_key=retry_key) as calls:
        try:
            await calls.enter()
            world = ElasticWorld(calls, None if is_plain else Rollback(state))
            monitor = calls.node.monitor
            monitor.min_size, monitor.max_size = limits.min_size, limits.max_size
            if not is_plain:
                monitor.commands["drain"] = world.request_leave
            yield world
        finally:
            calls.view.feed.end(None)


def make_limits(min_size: int, max_size: int | None) -> Limits:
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


class ElasticWorld:
    """One member's view of its world. The view moves on only at the start of a call."""

    def __init__(self, calls: Calls, rollback: Rollback | None) -> None:
        self._rollback = rollback
        self._calls = calls
        self._node = calls.node
        self._view = calls.view

    @property
    def comm(self) -> Communicator:
        """The communicator of all members. It is closed when the next one takes its place."""
        return self._view.comm

    @property
    def epoch(self) -> int:
        """The number of that membership, which is 0 for the founders'."""
        return self._view.epoch

    @property
    def address(self) -> str:
        """What a joiner can take for its `Config.rendezvous`, while this member lives."""
        return self._node.address

    @property
    def left(self) -> bool:
        """Whether this member has left on request."""
        return self._view.left

    def __repr__(self) -> str:
        return f"<elastic world: epoch {self.epoch}, rank {self.comm.rank} of {self.comm.size}>"

    @trio.lowlevel.enable_ki_protection
    async def step(self, fn: Callable[..., Awaitable[T]], *args: Any, admit: bool = True) -> T:
        """Return ``await fn(comm, *args)``, on all surviving members or on none.

        If a member fails, `fn` is cancelled and runs again among the rest. Any other exception
        propagates, a cancellation too. If this member then goes on, the step raises
        `CollectiveAborted` on the others. In each case, what the attempt has changed in its
        arguments, in the state, and through collectives and receives is put back first.

        Args:
            admit: Whether waiting joins and leaves take effect first. Pass False where the state
                is not yet up to date, as in the later steps of one iteration.
        """
        return await self._step(fn, args, admit, operator.call)

    @trio.lowlevel.enable_ki_protection
    async def _step(
        self, fn: Callable[..., Awaitable[T]], args: tuple[Any, ...], admit: bool, runner: Runner
    ) -> T:
        work = Work(fn, args, self._rollback, runner)
        call = Call.STEP if admit else Call.STEP_WITHOUT_ADMITTING
        try:
            await self._calls.run(call, f"step({work.name}, admit={bool(admit)})", work)
        except BaseException:
            work.undo()
            raise
        work.close()
        self._view.take_change()
        return work.result

    async def boundary(self) -> Change | None:
        """A barrier at which all waiting joins and leaves take effect.

        Returns how the membership has changed since the last call returned, or None if it has not.
        """
        await self._calls.run(Call.BOUNDARY, "boundary()")
        return self._view.take_change()

    async def recover(self) -> Change | None:
        """Go over to the membership without those who have failed, and return the change.

        It waits only for the survivors' agreement, and returns None if no failure is known.
        """
        await self._calls.run(Call.RECOVER)
        return self._view.take_change()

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
        self._calls.tell(self._calls.machine.request_leave, member.id)

    def changes(self) -> AsyncIterator[Change]:
        """Each change from now until the block ends. Raises `QuorumLost` and `Evicted` too."""
        return Reader(self._view.feed)
