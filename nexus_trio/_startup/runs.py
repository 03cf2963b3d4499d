"""Which run of its job a process is at.

A *run* is one elastic world. A script may open several, one after another, and a process that is
started again begins at the top. So each process counts the runs that it has been through, and is
let into the run with that number only.
"""

import operator
from collections.abc import Sequence
from weakref import WeakKeyDictionary

import attrs
import msgspec

from .._config.settings import Config
from .._errors import Evicted, QuorumLost
from .._site import SITE, Site
from .messages import Participant, Previous, RankInfo


@attrs.define
class History:
    """What a process remembers of its job from one run to the next."""

    next_run: int = 0
    retry_key: Sequence[object] | None = None  # Of the last call, if it was cut off from its run.
    previous: Previous | None = None
    homes: list[str] = attrs.Factory(list)
    may_host: bool = False  # Whether the rendezvous may have gone with rank 0.


_histories: WeakKeyDictionary[Site, dict[object, History]] = WeakKeyDictionary()


def history_of(config: Config) -> History:
    site = SITE.get()
    job = site.pid, config.rendezvous, config.job, config.rank  # A fork begins anew.
    return _histories.setdefault(site, {}).setdefault(job, History())


class RunEntry:
    """One call's attempt to take part in a run.

    Args:
        number: The run, if the program has named it.
        retry_key: The objects that the call works on. A call that follows `Evicted` or `QuorumLost`
            with the very same ones is another try at the same run.
    """

    def __init__(
        self, config: Config, number: int | None = None, retry_key: Sequence[object] = ()
    ) -> None:
        self._history = history = history_of(config)
        self._retry_key = retry_key
        self._has_begun = False
        if number is None:
            last = history.retry_key
            is_retry = last is not None and list(map(id, last)) == list(map(id, retry_key))
            number = history.next_run - is_retry
        self.number = _checked(number)
        previous = history.previous
        if previous is not None and self.number <= previous.run:
            # Unless this call tries again, it comes as a stranger: perhaps to another job.
            tries_again = self.number == previous.run and history.retry_key is not None
            if previous.ended or not tries_again:
                history.previous, history.may_host = None, False
        self.previous, self.homes, self.may_host = history.previous, history.homes, history.may_host

    @property
    def must_join(self) -> bool:
        """Whether this process was cut off from others who may be going on with this run."""
        previous = self.previous
        return previous is not None and previous.run == self.number and len(previous.members) > 1

    def begin(self) -> None:
        """The run has been found, or is said to be over. Either way it counts."""
        self._has_begun = True
        self._history.next_run, self._history.retry_key = self.number + 1, None

    def note_epoch(self, me: RankInfo, number: int, members: list[RankInfo]) -> None:
        assert me.origin is not None
        history = self._history
        if any(info.id == me.id for info in members):
            names = [Participant(c.token, c.host, c.pid, i, c.rank) for i, c in enumerate(members)]
            history.previous = Previous(self.number, me.origin, number, me.token, names)
            history.homes = me.homes
            history.may_host = me.origin.beacons and all(info.rank != 0 for info in members)
        elif not members and history.previous and history.previous.origin == me.origin:
            history.previous = msgspec.structs.replace(history.previous, ended=True)

    def end(self, error: BaseException | None) -> None:
        cut_off = error and BaseExceptionGroup("", [error]).subgroup((Evicted, QuorumLost))
        if self._has_begun and cut_off:
            self._history.retry_key = self._retry_key


def _checked(number: int) -> int:
    try:
        number = operator.index(number)
    except TypeError:
        raise TypeError(f"run must be an integer, not {type(number).__name__}") from None
    if not 0 <= number < 2**63:
        raise ValueError(f"run must be from 0 to 2**63 - 1, but is {number}")
    return number
