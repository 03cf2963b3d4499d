"""Collectives on plain data, and `split`, which is built on them."""

import operator
from typing import Any

from nexus_trio import Communicator
from nexus_trio._internal import new_token
from nexus_trio.lowlevel import decode_value, encode_value, stage_value

from ._arguments import check_root
from ._broadcast import broadcast_bytes
from ._gather import share_bytes


async def broadcast_value(comm: Communicator, value: Any, root: int = 0, *, tag: int = 0) -> Any:
    """Return the root's `value`, which is anything that `Communicator.send` takes.

    It costs a `broadcast` of the encoded value, which follows right behind its length.
    """
    async with comm.open_call(tag) as call:
        root = check_root(root, call.size)
        encoded = await stage_value(value) if call.rank == root else None
        await call.begin(f"broadcast_value(root={root})")
        return decode_value(await broadcast_bytes(call, encoded, root, roll_call=True))


async def all_gather_values(comm: Communicator, value: Any, *, tag: int = 0) -> list[Any]:
    """Return every rank's `value`, by rank. It costs an `all_gather` of the encoded values."""
    async with comm.open_call(tag) as call:
        encoded = await stage_value(value)
        await call.begin("all_gather_values()")
        return list(map(decode_value, await share_bytes(call, encoded)))


async def split(
    comm: Communicator, color: int | str | None, key: int = 0, *, tag: int = 0
) -> Communicator | None:
    """Return a new communicator of the ranks that gave the same `color`, or None if that is None.

    Its ranks are in the order of their `key`, and then of their rank here.
    """
    async with comm.open_call(tag) as call:
        try:
            if color is not None:
                color = str.__str__(color) if isinstance(color, str) else operator.index(color)
            encoded = encode_value([color, operator.index(key), new_token().hex()])
        except TypeError:
            raise TypeError(
                f"color must be an int, a str or None, and key an int, not {color!r} and {key!r}"
            ) from None
        await call.begin("split()")
        colors, keys, tokens = zip(
            *map(decode_value, await share_bytes(call, encoded)), strict=True
        )
    if color is None:
        return None
    ranks = sorted(
        (rank for rank in range(comm.size) if colors[rank] == color), key=keys.__getitem__
    )
    # Equal names would give an earlier communicator of these ranks again.
    return comm.subgroup(ranks, name=f"split {tokens[0]}")
