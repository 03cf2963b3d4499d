"""Watches over one peer from start to end, and gives the verdict on it.

The lifeline is a second, idle stream that the peer's kernel answers. It closes when the process
ends, however that happens, and stays open while the process only computes. A rank that has the
chance writes a `CloseNotice` on it first, which no backlog of data can hold up.

A proxy on the way can close it too, so the end of a lifeline proves an exit only if it is local.
"""

from contextlib import suppress

import trio

from ..._awake import sleep_awake
from ..._channel import CHANNEL_ERRORS, Channel
from ..._errors import summarize
from ..._sockets import limit_silence, retransmit_steadily
from .. import frames
from ..causes import Cause
from ..connection import CloseNotice, Connection, Ping
from ..frames import Kind
from ..peer import Peer
from .protocols import Membership

# The link and the lifeline end at about the same time, in either order. The first waits this long
# for the second: the link may hold last messages, and the lifeline the reason.
_GRACE = 0.1

_PING_INTERVAL = 0.5
_PINGS_PER_SECOND = 200  # To all peers together.
_CLOSED = (
    "seems to have exited: it was killed, or it crashed, or else a proxy on the way has closed its "
    "connection. See its own output, and whether its host ran out of memory."
)


class Lifelines:
    """Runs the tasks of each linked peer, including those that were linked before `run`."""

    def __init__(self, engine: Membership) -> None:
        self._engine = engine
        self._nursery: trio.Nursery | None = None
        self._early: list[tuple[Peer, Connection]] = []

    def add(self, peer: Peer, connection: Connection) -> None:
        if self._nursery is None:
            self._early.append((peer, connection))
        else:
            self._nursery.start_soon(_attend, self._engine, peer, connection)

    async def run(self) -> None:
        """Return once the engine has closed and every peer has been told."""
        async with trio.open_nursery() as self._nursery:
            while self._early:
                self.add(*self._early.pop(0))
            await self._engine.me.parting.wait()


@trio.lowlevel.enable_ki_protection
async def _attend(engine: Membership, peer: Peer, connection: Connection) -> None:
    """Run until the peer has failed or the engine has closed."""
    judged = trio.Event()
    try:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(peer.driver.run_reader)
            nursery.start_soon(peer.driver.run_writer)
            nursery.start_soon(_judge, engine, peer, connection, judged)
            if connection.link_is_tcp or connection.lifeline_is_tcp:
                await _ping_until_parting(engine, peer, connection)
            await peer.parting.wait()
            with trio.move_on_after(5 * _GRACE):
                await engine.waiting.sleep(peer.driver.is_flushed, (peer,), None)
            close_notice = (
                CloseNotice(because=peer.cause) if peer.failed else engine.lifecycle.close_notice
            )
            if close_notice is None:  # It is an outsider that has hung up.
                close_notice = CloseNotice()
            # No time limit: to close a lifeline without the notice would be to feign death.
            with suppress(*CHANNEL_ERRORS):
                await connection.lifeline.send(close_notice)
            engine.parted(peer)
            if connection.is_local and not (engine.lifecycle.close_notice or peer.is_outsider):
                # It may have been given up on another's word, just before its exit showed here.
                with trio.move_on_after(10 * _GRACE):
                    await judged.wait()
            nursery.cancel_scope.cancel()
    finally:
        peer.driver.disconnect()
        connection.released.set()


async def _ping_until_parting(engine: Membership, peer: Peer, connection: Connection) -> None:
    """Ever more rarely while the peer computes, so that its socket never fills up with pings."""
    # The kernel counts silence from the first ping that is not acknowledged.
    seconds = engine.config.unreachable_timeout
    limit_silence(connection.lifeline.stream, max(seconds - _PING_INTERVAL, seconds / 2))
    retransmit_steadily(connection.lifeline.stream)
    while True:
        share = len(engine.peers.neighbours) / _PINGS_PER_SECOND
        with trio.move_on_after(max(_PING_INTERVAL, share, peer.liveness.silence / 10)):
            await peer.parting.wait()
            return
        if connection.link_is_tcp and not peer.driver.backlog:
            peer.driver.post(frames.head(Kind.HEARTBEAT) + engine.activity.describe().encode())
        if connection.lifeline_is_tcp:
            with suppress(*CHANNEL_ERRORS):
                await connection.lifeline.send(Ping())


@trio.lowlevel.enable_ki_protection
async def _judge(
    engine: Membership, peer: Peer, connection: Connection, judged: trio.Event
) -> None:
    ending: CloseNotice | Exception | None = None
    peer.liveness.awaits_verdict = True
    async with trio.open_nursery() as nursery:
        nursery.start_soon(_cancel_after_link, peer, nursery.cancel_scope)
        ending = await _read_to_end(connection.lifeline)
        nursery.cancel_scope.cancel()
    peer.driver.resume_reader()
    with trio.move_on_after(0 if peer.failed else _GRACE):
        await peer.driver.ended.wait()
    while peer.driver.step():
        pass
    peer.liveness.awaits_verdict = False
    if peer.is_outsider:
        has_left = ending == CloseNotice()
        engine.drop(
            peer, _hung_up(peer) if has_left else _verdict(engine, peer, connection, ending)
        )
    elif ending == CloseNotice():
        engine.all_have_left(peer)
    else:
        engine.lose(peer, _verdict(engine, peer, connection, ending))
    peer.driver.disconnect()
    judged.set()


async def _read_to_end(lifeline: Channel) -> CloseNotice | Exception:
    message: Ping | CloseNotice
    try:
        while isinstance(message := await lifeline.receive(Ping | CloseNotice), Ping):
            pass
    except CHANNEL_ERRORS as error:
        return error
    return message


async def _cancel_after_link(peer: Peer, scope: trio.CancelScope) -> None:
    await peer.driver.ended.wait()
    await sleep_awake(10 * _GRACE, steps=10)
    scope.cancel()


def _verdict(
    engine: Membership, peer: Peer, connection: Connection, ending: CloseNotice | Exception | None
) -> Cause:
    ids = (peer.member.id,)
    if isinstance(ending, CloseNotice):
        # When all fall together, each should name the first to fall.
        cause = (
            (ending.because if engine.lifecycle.aborts else None) or ending.raised or ending.because
        )
        assert cause is not None
        return cause
    # A kernel resets the connection of a process that dies with a ping or a notice unread.
    was_reset = ending is not None and isinstance(ending.__cause__, ConnectionResetError)
    may_reset = connection.is_local or connection.lifeline_is_tcp
    if peer.liveness.vouched and (isinstance(ending, EOFError) or (was_reset and may_reset)):
        proof = killed(peer.member.id, peer.name)
        if connection.is_local:
            return proof
        is_likely = peer.machine == engine.me.machine
        return Cause("exited", ids, proof.text if is_likely else f"{peer.name} {_CLOSED}")
    what, error = (
        ("lifeline", ending) if ending else (f"{peer.driver.transport} link", peer.driver.error)
    )
    assert error is not None
    reason = summarize(error.__cause__ or error)
    text = f"{peer.name} is unreachable: its {what} broke ({reason})"
    return Cause("unreachable", ids, f"{text}. Check that process, its host and the network.")


def killed(member: int, name: str) -> Cause:
    advice = "See its own output, and whether its host ran out of memory."
    text = f"{name} has exited: it was killed, or it crashed. {advice}"
    return Cause("exited", (member,), text, proven=True)


def _hung_up(outsider: Peer) -> Cause:
    return Cause("left", (outsider.member.id,), f"{outsider.name} has ended its block")


def left(peer: Peer) -> Cause:
    return Cause(
        "left",
        (peer.member.id,),
        f"{peer.name} has left its open_world block. It must stay for as long as others need it.",
    )
