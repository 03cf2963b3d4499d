"""One group's part of a world: a communicator, with a timeout and calls of its own."""

import threading
from collections import Counter
from collections.abc import Sequence
from functools import partial

from nexus_trio import Communicator, NexusError
from nexus_trio._internal import as_group

from .work import Work, WorkQueue
from .world import World


class Channel:
    """Any thread but the world's may call its methods.

    Attributes:
        ranks: Its members, by their ranks in the world.
        global_ranks: The same in the default group. For that group itself it is empty.
        comm: For the world's thread, once that has come to it.
    """

    def __init__(
        self,
        world: World,
        ranks: Sequence[int],
        rank: int,
        global_ranks: Sequence[int],
        timeout: float,
        *,
        is_whole_world: bool = True,
    ) -> None:
        self.world = world
        self.ranks = ranks
        self.rank = rank
        self.global_ranks = global_ranks
        self.is_default = not global_ranks
        self.timeout = timeout
        self.is_whole_world = is_whole_world
        self.is_closed = False
        self.loss: NexusError | None = None  # Of a member. It fails every later collective.
        self.comm: Communicator = world.comm if is_whole_world else None  # type: ignore[assignment]
        self._lock = threading.RLock()  # Nothing is submitted after `close`.
        self._splits: Counter[object] = Counter()  # PyTorch uses a destroyed group's name again.

    def split(self, members: Sequence[int], name: str, timeout: float) -> "Channel":
        """Only those `members` call this, and it sends nothing."""
        if len(set(members)) < len(members) or not set(members) <= set(range(len(self.ranks))):
            raise ValueError(f"{members} are not different ranks of a group of {len(self.ranks)}")
        self.world.check_is_ours()
        child = Channel(
            self.world,
            [self.ranks[each] for each in members],
            members.index(self.rank),
            [self.global_ranks[each] if self.global_ranks else each for each in members],
            timeout,
            is_whole_world=False,
        )
        self._splits[key := (name, *members)] += 1
        label = f"{name} {self._splits[key]}"

        def open_comm() -> None:
            child.comm = self.comm.subgroup(members, name=label)
            as_group(child.comm).timeout = timeout

        with self._lock:
            self._check_is_open()
            self.world.order(open_comm)
        return child

    def set_timeout(self, seconds: float) -> None:
        self.timeout = seconds
        if self.is_whole_world:
            self.world.timeout = seconds
        self.world.order(lambda: setattr(self.comm, "timeout", seconds))

    def submit(self, work: Work) -> None:
        with self._lock:
            self._check_is_open()
            self.world.submit(work)

    def _check_is_open(self) -> None:
        if self.is_closed:
            raise NexusError("this process group has been destroyed")

    def close(self, failure: BaseException | None) -> None:
        """As `World.close`. The next collective of a rank that goes on hears why."""
        if self.is_whole_world:
            self.world.close(failure)
            return
        farewell = Work(self, "destroy_process_group", WorkQueue("collective"), [])
        farewell.needs_everyone = False
        farewell.steps = [partial(self._leave, failure)]

        def is_dropped(work: Work) -> bool:
            return work.channel is self and (failure is not None or work.queue.kind == "recv")

        with self._lock:
            if not self.is_closed and self.world.is_ours and not self.world.is_closed:
                self.is_closed = True
                self.world.order(lambda: self.world.drop_calls(is_dropped))
                self.world.submit(farewell)

    async def _leave(self, failure: BaseException | None, comm: Communicator) -> None:
        as_group(comm).desert(failure)
        await self.world.wait_for_sends(self)
        comm.close()
