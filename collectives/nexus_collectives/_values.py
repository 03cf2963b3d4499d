"""Collectives on plain data, and `split`, which is built on them."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

from nexus_trio import Communicator
from nexus_trio._internal import new_token
from nexus_trio.lowlevel import Array, decode_value, encode_value, stage_value

from ._arguments import check_root
from ._broadcast import broadcast_bytes
from ._functions import function_name
from ._gather import gather_within, share_bytes
from ._operators import Function
from ._scatter import all_to_all_within, read_parts, scatter_within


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


async def gather_values(
    comm: Communicator, value: Any, root: int = 0, *, tag: int = 0
) -> list[Any] | None:
    """Return every rank's `value` at the root, and None elsewhere. It costs a `gather`."""
    async with comm.open_call(tag) as call:
        root = check_root(root, call.size)
        encoded = await stage_value(value)
        await call.begin(f"gather_values(root={root})")
        gathered = await gather_within(call, encoded, encoded, root)
        return None if gathered is None else list(map(decode_value, gathered))


async def scatter_values(
    comm: Communicator, values: Sequence[Any] | None, root: int = 0, *, tag: int = 0
) -> Any:
    """Give rank r the root's ``values[r]``. Only the root's are read. It costs a `scatter`."""
    async with comm.open_call(tag) as call:
        root, size = check_root(root, call.size), call.size
        read = read_parts(await _stage_each(values, size), size) if call.rank == root else ([], [])
        await call.begin(f"scatter_values(root={root})")
        return decode_value(await scatter_within(call, *read, root))


async def all_to_all_values(
    comm: Communicator, values: Sequence[Any], *, tag: int = 0
) -> list[Any]:
    """Send ``values[r]`` to rank r, and return what each rank has sent to this one."""
    async with comm.open_call(tag) as call:
        read = read_parts(await _stage_each(values, call.size), call.size)
        await call.begin("all_to_all_values()")
        return list(map(decode_value, await all_to_all_within(call, *read)))


async def _stage_each(values: Any, size: int) -> list[Array]:
    if not isinstance(values, Sequence) or isinstance(values, str | bytes):
        raise TypeError(
            f"values must be a list with one for each rank, not {type(values).__name__}"
        )
    if len(values) != size:
        raise ValueError(f"values must hold one for each of {size} ranks, not {len(values)}")
    return [await stage_value(each) for each in values]


async def all_reduce_value(comm: Communicator, value: Any, fn: Function, *, tag: int = 0) -> Any:
    """Return ``fn(fn(value0, value1), value2)`` and so on, over all ranks in order.

    With ``(x, comm.rank)`` and `max` it is MPI's MAXLOC. Only rank 0 runs `fn`, on copies, so all
    ranks get the same result. It costs a `gather` and a `broadcast`.
    """
    async with comm.open_call(tag) as call:
        encoded = await stage_value(value)
        await call.begin(f"all_reduce_value({function_name(fn)})")
        total = None
        if (gathered := await gather_within(call, encoded, encoded, 0)) is not None:
            total = await stage_value(functools.reduce(fn, map(decode_value, gathered)))
        return decode_value(await broadcast_bytes(call, total, 0, roll_call=False))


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
