"""`all_gather` and `gather`. Shapes may differ by rank, so layouts go round before the data."""

import math
from typing import Any

from nexus_trio import Communicator
from nexus_trio.lowlevel import MAX_PAYLOAD, Array, Call, dtype_name

from ._arguments import check_root, input_array
from ._blocks import NOTHING
from ._hosts import Among, ranks_by_host
from ._layout import Layout, allocate_all, restore_all
from ._transfer import FEW_RANKS, transfer, transfer_packed
from ._trees import binomial, binomial_subtree, stream_down, tree_for


async def all_gather(comm: Communicator, x: Any, *, out: Any = None, tag: int = 0) -> Any:
    """Give every rank the list of all ranks' `x`. They have one dtype; their shapes may differ.

    `out` is a list of arrays, or one array with a row for each rank.

    Each rank sends n(p - 1) bytes. Up to 8 ranks do that directly, in 1 step. More take log p steps
    of dissemination if all the arrays fit one chunk, and otherwise p - 1 steps round a ring. The
    layouts go first, in the same way. Where ranks share hosts, that is done within each host and
    then between hosts.
    """
    async with comm.open_call(tag) as call:
        source = input_array(x)
        await call.begin(f"all_gather({dtype_name(source.dtype)})")
        layouts = await _share_layouts(call, Layout.of(x, source))
        results = allocate_all(layouts, out, source)
        results[call.rank][...] = source
        await share(call, results)
    return restore_all(layouts, results, out)


async def gather(
    comm: Communicator, x: Any, root: int = 0, *, out: Any = None, tag: int = 0
) -> Any:
    """As `all_gather`, but only for the root. The others get None, and their `out` is ignored.

    After the layouts, arrays that together fit one chunk go up a binomial tree in log p steps.
    Larger ones go straight to the root, which has to take in all their bytes anyway.
    """
    async with comm.open_call(tag) as call:
        root = check_root(root, call.size)
        source = input_array(x)
        await call.begin(f"gather({dtype_name(source.dtype)}, root={root})")
        layouts = await _share_layouts(call, Layout.of(x, source))
        held = {call.rank: source}
        if call.rank == root:
            results = allocate_all(layouts, out, source)
            results[root][...] = source
            held = dict(enumerate(results))
        if fits_a_tree(layouts):
            await _gather_up(call, root, layouts, held)
        elif call.rank == root:
            await transfer(call, [], {rank: held[rank] for rank in held if rank != root})
        else:
            await transfer(call, [(source, [root])], {})
    return restore_all(layouts, results, out) if call.rank == root else None


def fits_a_tree(layouts: list[Layout]) -> bool:
    """Whether passing the arrays through other ranks saves more steps than it costs in copies."""
    nbytes = sum(math.prod(each.shape) * each.dtype.itemsize for each in layouts)
    return len(layouts) > 3 and nbytes <= MAX_PAYLOAD


async def _gather_up(call: Call, root: int, layouts: list[Layout], held: dict[int, Array]) -> None:
    node = binomial(call.rank, call.size, root)
    subtree = binomial_subtree(call.rank, call.size, root)
    mine = held[call.rank]
    held |= {rank: layouts[rank].allocate(None, mine) for rank in subtree if rank not in held}
    for child in reversed(node.children):
        theirs = [held[rank] for rank in binomial_subtree(child, call.size, root)]
        await transfer_packed(call, None, [], child, theirs)
    if node.parent is not None:
        await transfer_packed(call, node.parent, [held[rank] for rank in subtree], None, [])


async def _share_layouts(call: Call, mine: Layout) -> list[Layout]:
    encoded = [mine.encode() if rank == call.rank else Layout.blank() for rank in range(call.size)]
    await share(call, encoded)
    return list(map(Layout.decode, encoded))


async def share_bytes(call: Call, mine: Array) -> list[Array]:
    """Every rank's bytes, whatever their lengths."""
    layouts = await _share_layouts(call, Layout.of(mine, mine))
    results = allocate_all(layouts, None, mine)
    results[call.rank] = mine
    await share(call, results)
    return results


async def share(call: Call, arrays: list[Array]) -> None:
    """Each rank holds its own of `arrays`. Fill in the others."""
    rank, size = call.rank, call.size
    if (hosts := ranks_by_host(call.network)) is not None:
        await _share_in_two_levels(call, arrays, hosts)
    elif size <= FEW_RANKS and call.network.neighbours is None:
        others = {other: arrays[other] for other in range(size) if other != rank}
        await transfer(call, [(arrays[rank], list(others))], others)
    elif sum(each.nbytes for each in arrays) <= MAX_PAYLOAD:
        mine_first = arrays[rank:] + arrays[:rank]
        held = 1
        while held < size:
            incoming = mine_first[held : 2 * held]
            outgoing = mine_first[: len(incoming)]
            dest, source = (rank - held) % size, (rank + held) % size
            await transfer_packed(call, dest, outgoing, source, incoming)
            held *= 2
    else:
        for step in range(size - 1):
            outgoing_now = [(arrays[rank - step], [(rank + 1) % size])]
            await transfer(call, outgoing_now, {(rank - 1) % size: arrays[rank - step - 1]})


async def _share_in_two_levels(call: Call, arrays: list[Array], hosts: list[list[int]]) -> None:
    """Each array crosses into each other host once."""
    local = next(ranks for ranks in hosts if call.rank in ranks)
    within = Among(call, local)
    await share(within, [arrays[rank] for rank in local])
    for index in range(max(map(len, hosts))):
        turn = [arrays[ranks[index]] if index < len(ranks) else NOTHING for ranks in hosts]
        if call.rank == local[0]:
            await share(Among(call, [ranks[0] for ranks in hosts]), turn)
        for ranks, array in zip(hosts, turn, strict=True):
            if ranks is not local:
                await stream_down(within, tree_for(array.nbytes, within, 0), array)
