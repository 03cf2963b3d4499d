"""Makes a persistent request of a small `send` or `recv_into`. See `_engine/persistent.py`."""

from functools import partial
from typing import Any

import numpy as np
import trio

from ..._arrays.values import SMALL, pack
from .. import frames
from ..frames import Kind
from ..peer import Peer
from ..persistent import Condition, RequestKind
from .exchange import TRIES, Exchange
from .inbox import cost
from .protocols import MessageGroup


def persist_message(
    group: MessageGroup, array: Any, tag: int, name: str, rank: int, peer: Peer
) -> None:
    """Let `repeat` make this call again. `name` is ``send`` or ``recv_into``."""
    if type(array) is not np.ndarray or array.nbytes >= SMALL or not peer.driver.is_native:
        return
    if not group.persistent_requests.wants(array, options := (tag, name, rank)) or group.closed:
        return
    engine, packed, is_send = group.engine, pack(array), name == "send"
    sizes = packed.data_size, len(packed.envelope)
    conditions: list[Condition] = [(engine.lifecycle, "closed"), (engine.waiting, "clogged")]
    if is_send:
        conditions.append((peer, "cause"))
    else:  # No message is ahead of the one in the link, and no other receive has waited longer.
        conditions += [(engine.inbox, "queues"), (peer.driver, "sleepers")]
    limits = cost(*sizes), engine.inbox.most_owed, engine.config.max_unread
    group.persistent_requests.add(
        RequestKind.SEND if is_send else RequestKind.RECEIVE,
        array,
        options,
        conditions=conditions,
        description=(tag, peer, ()) if is_send else (tag, None, (peer,)),
        head=frames.head(Kind.MESSAGE, group.context, tag)
        + frames.OUTLINE.pack(*sizes, packed.fit),
        tries=TRIES,
        resume=partial(_resume, tag, is_send, peer),
        details=(peer.driver.port, peer.account, packed.envelope, engine.outbound.ids, *limits),
    )


@trio.lowlevel.enable_ki_protection
async def _resume(
    tag: int,
    is_send: bool,
    peer: Peer,
    group: MessageGroup,
    array: Any,
    out: None,
    step: int,
    has_polled: bool,
    interruption: BaseException | None,
) -> None:
    """A message has one step. If that has been taken, only the link's driver has work left."""
    peer.driver.settle()
    if interruption is not None:
        raise interruption
    if not step:
        await Exchange(group, tag, None, (peer,)).run(None, array)
    elif is_send and peer.driver.backlog:
        await Exchange(group, tag, peer).linger(peer)
    else:
        await group.engine.waiting.let_others_run()
