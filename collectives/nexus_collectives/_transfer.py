"""Moves whole arrays between ranks, in chunks."""

from collections.abc import Mapping, Sequence
from itertools import zip_longest

import numpy as np

from nexus_trio.lowlevel import Array, Call

from ._blocks import chunks, native

FEW_RANKS = 8  # Up to this many, each sends straight to all the others.


async def transfer(
    call: Call, outgoing: Sequence[tuple[Array, Sequence[int]]], incoming: Mapping[int, Array]
) -> None:
    """Send each of `outgoing` to its ranks, and fill each of `incoming` from its rank.

    All move abreast, a chunk of each in turn, so no order of sizes can deadlock.
    """
    reading = zip_longest(*[chunks(array, load=True, store=False) for array, _ in outgoing])
    writing = zip_longest(*[chunks(array, load=False, store=True) for array in incoming.values()])
    for pieces, places in zip_longest(reading, writing, fillvalue=()):
        for piece, (_, dests) in zip(pieces, outgoing, strict=False):
            if piece is not None:
                await call.send(piece, *dests)
        due = {rank: at for rank, at in zip(incoming, places, strict=False) if at is not None}
        arrived = await call.recv_each(list(due), list(due.values()))
        for place, piece in zip(due.values(), arrived, strict=True):
            place[...] = piece


async def transfer_packed(
    call: Call,
    dest: int | None,
    outgoing: Sequence[Array],
    source: int | None,
    incoming: Sequence[Array],
) -> None:
    """Send several small arrays as one, and receive several as one. None stands for neither."""
    packed = b"".join([each.astype(native(each.dtype), copy=False).tobytes() for each in outgoing])
    buffer = np.empty(sum(each.nbytes for each in incoming), np.uint8)
    await transfer(
        call,
        [] if dest is None else [(np.frombuffer(packed, np.uint8), [dest])],
        {} if source is None else {source: buffer},
    )
    offset = 0
    for each in incoming:
        each[...] = np.frombuffer(buffer, native(each.dtype), each.size, offset).reshape(each.shape)
        offset += each.nbytes
