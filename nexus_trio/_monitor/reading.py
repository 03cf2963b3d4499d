"""A rank's calls and waits, as read from outside its event loop.

The loop may run meanwhile. So every container is copied in one step before it is walked, and the
parts of a reading may be a moment apart.
"""

from itertools import groupby

from .._engine import waiting
from .._engine.activity import name_call
from .._engine.causes import clip
from .._engine.collectives.call import CollectiveCall
from .._engine.record import clock
from .._engine.worlds.engine import Engine
from .messages import Link, PastCall, Turn, Wait
from .stacks import Loop

_MOST_WAITS = 16
_LONGEST_NAME = 300


def read_waits(engine: Engine, loop: Loop) -> list[Wait]:
    """Collectives are first and waits aside last, and otherwise the oldest is first."""
    asleep = [wait for wait in list(engine.waiting.asleep) if wait.describe is not None]
    aside = loop.tasks_aside({wait.task for wait in asleep})
    asleep.sort(
        key=lambda wait: (
            not isinstance(wait.call, CollectiveCall),
            wait.task in aside,
            _began(wait),
        )
    )
    return [_read_wait(engine, wait, wait.task in aside) for wait in asleep[:_MOST_WAITS]]


def _began(wait: waiting.Wait) -> float:
    return wait.call.began if isinstance(wait.call, CollectiveCall) else wait.began


def _read_wait(engine: Engine, wait: waiting.Wait, is_aside: bool) -> Wait:
    assert wait.describe is not None
    peers = [] if engine.me in wait.peers else [each for each in wait.peers if not each.cause]
    call, turn = wait.call, None
    if isinstance(call, CollectiveCall):
        tag = call.state.tag
        number = call.state.number - tag.base
        numbers = {peer.member.id: number - tag.leads.get(peer, 0) for peer in call.group.others}
        turn = Turn(*tag.key, numbers)
    name = call.name() if isinstance(call, CollectiveCall) else wait.describe()
    ids = [peer.member.id for peer in peers]
    return Wait(clip(name, _LONGEST_NAME), clock() - _began(wait), ids, turn, is_aside and not turn)


def read_calls(engine: Engine) -> list[PastCall]:
    """The latest is first. C does not see that a call equals one that Python has noted."""
    record = engine.activity.record
    entries = record.read() if record else ()
    named = [(name_call(call), count, time) for call, count, time in entries]
    runs = (list(run) for _, run in groupby(named, lambda entry: entry[0]))
    return [
        PastCall(clip(run[0][0], _LONGEST_NAME), sum(each[1] for each in run), clock() - run[0][2])
        for run in runs
    ]


def read_counts(engine: Engine) -> list[tuple[int, int, int]]:
    return [(*tag.key, tag.count - tag.base) for tag in engine.calls.tags.known()]


def read_links(engine: Engine) -> dict[int, Link]:
    return {
        peer.member.id: Link(
            peer.driver.transport,
            peer.driver.port.bytes_sent + (peer.gpu_channel.bytes_sent if peer.gpu_channel else 0),
            cause.text if (cause := peer.cause) and cause.is_fatal else "",
        )
        for peer in engine.peers.others
    }
