"""Finds out for whom a collective call has waited too long."""

from collections.abc import Callable

import trio

from ..causes import Cause, clip
from ..frames import Kind
from ..peer import Peer
from .protocols import CallGroup
from .state import CallState

_INQUIRY_TIME = 1.0


async def time_out(
    group: CallGroup, state: CallState, awaited: Peer, describe: Callable[[], str]
) -> None:
    """Ask every rank where it is, since `awaited` may be waiting too. Then fail the call."""
    engine, others = group.engine, group.others
    for peer in others:
        peer.driver.post(state.head(Kind.INQUIRE))
    with trio.move_on_after(_INQUIRY_TIME):
        await engine.waiting.sleep(
            lambda: state.cause or len(state.reports) == len(others),
            others,
            describe,
            lines=(state,),
        )
    missing = {}
    for peer in others:
        if peer not in state.reports:
            missing[peer] = (
                "does not answer: it is computing, or stopped. "
                f"At its last heartbeat it was {peer.liveness.doing}"
                if peer.liveness.doing
                else "does not answer: it, or a relay on the way, is computing or stopped"
            )
        elif not state.reports[peer][0]:
            missing[peer] = f"has not made the call: it is {state.reports[peer][1]}"
    lines = [f"  {peer.name} {why}" for peer, why in missing.items()]
    text = "\n".join(
        [
            f"it made no progress for {group.timeout:g} s.",
            *(lines or [f"  Every rank is in the call, but {awaited.name} has sent nothing"]),
            "Every rank must make the same calls. If they are only slow, raise NEXUS_TRIO_TIMEOUT.",
        ]
    )
    ids = tuple(peer.member.id for peer in missing)
    engine.calls.fail(state, Cause("timeout", ids, clip(text)))
