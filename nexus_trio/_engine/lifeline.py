"""Watches over one peer from start to end, and gives the verdict on it.

The lifeline is a second, idle stream that the peer's kernel answers. It closes when the process
ends, however that happens, and stays open while the process only computes. A rank that has the
chance writes a `Farewell` on it first, which no backlog of data can hold up.
"""

from contextlib import suppress
from typing import TYPE_CHECKING

import trio

from .._awake import sleep_awake
from .._channel import CHANNEL_ERRORS, Channel
from .._errors import summarize
from .causes import Cause
from .connection import Connection, Farewell
from .peer import Peer

if TYPE_CHECKING:
    from .engine import Engine

# The link and the lifeline end at about the same time, in either order. The first waits this long
# for the second: the link may hold last messages, and the lifeline the reason.
_GRACE = 0.1


@trio.lowlevel.enable_ki_protection
async def attend(engine: "Engine", peer: Peer, connection: Connection) -> None:
    """Run until the peer has failed or the engine has closed."""
    try:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(peer.run_reader)
            nursery.start_soon(peer.run_writer)
            nursery.start_soon(_judge, engine, peer, connection.lifeline)
            await peer.parting.wait()
            with trio.move_on_after(5 * _GRACE):
                await engine.waiting.sleep(peer.is_flushed, (peer,), None)
            farewell = Farewell(because=peer.cause) if peer.failed else engine.farewell
            assert farewell is not None
            # No time limit: to close a lifeline without the notice would be to feign death.
            with suppress(*CHANNEL_ERRORS):
                await connection.lifeline.send(farewell)
            engine.parted(peer)
            nursery.cancel_scope.cancel()
    finally:
        peer.disconnect()
        connection.released.set()


@trio.lowlevel.enable_ki_protection
async def _judge(engine: "Engine", peer: Peer, lifeline: Channel) -> None:
    ending: Farewell | Exception | None = None
    async with trio.open_nursery() as nursery:
        nursery.start_soon(_cancel_after_link, peer, nursery.cancel_scope)
        try:
            ending = await lifeline.receive(Farewell)
        except CHANNEL_ERRORS as error:
            ending = error
        nursery.cancel_scope.cancel()
    peer.resume_reader()
    with trio.move_on_after(_GRACE):
        await peer.link_ended.wait()
    while peer.step():
        pass
    if ending == Farewell():
        engine.all_have_left(peer)
    else:
        verdict = _verdict(engine, peer, ending)
        await engine.hesitate(peer, verdict)
        engine.lose(peer, verdict)
    peer.disconnect()


async def _cancel_after_link(peer: Peer, scope: trio.CancelScope) -> None:
    await peer.link_ended.wait()
    await sleep_awake(10 * _GRACE, steps=10)
    scope.cancel()


def _verdict(engine: "Engine", peer: Peer, ending: Farewell | Exception | None) -> Cause:
    ids = (peer.member.id,)
    if isinstance(ending, Farewell):
        # When all fall together, each should name the first to fall.
        cause = (ending.because if engine.aborts else None) or ending.raised or ending.because
        assert cause is not None
        return cause
    if isinstance(ending, EOFError) and peer.vouched:
        advice = "See its own output, and whether its host ran out of memory."
        return Cause(
            "exited", ids, f"{peer.name} has exited: it was killed, or it crashed. {advice}"
        )
    what, error = ("lifeline", ending) if ending else (f"{peer.transport} link", peer.link_error)
    assert error is not None
    reason = summarize(error.__cause__ or error)
    text = f"{peer.name} is unreachable: its {what} broke ({reason})"
    return Cause("unreachable", ids, f"{text}. Check that process, its host and the network.")


def left(peer: Peer) -> Cause:
    return Cause(
        "left",
        (peer.member.id,),
        f"{peer.name} has left its open_world block. It must stay for as long as others need it.",
    )
