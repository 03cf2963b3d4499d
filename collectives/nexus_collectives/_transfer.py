"""Moves whole arrays between ranks, in chunks."""

from collections.abc import Iterator, Mapping, Sequence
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
    packed, buffer = _room_for(outgoing), _room_for(incoming)
    for each, place in _places(outgoing, packed):
        place[...] = each.astype(native(each.dtype), copy=False).ravel().view(np.uint8)
    await transfer(
        call,
        [] if dest is None else [(packed, [dest])],
        {} if source is None else {source: buffer},
    )
    for each, place in _places(incoming, buffer):
        each[...] = place.view(native(each.dtype)).reshape(each.shape)


def _room_for(arrays: Sequence[Array]) -> Array:
    like = next((each for each in arrays if each.size), None)
    return np.empty(sum(each.nbytes for each in arrays), np.uint8, like=like)


def _places(arrays: Sequence[Array], packed: Array) -> Iterator[tuple[Array, Array]]:
    offset = 0
    for each in arrays:
        if each.size:
            yield each, packed[offset : (offset := offset + each.nbytes)]
