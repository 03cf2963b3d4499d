"""How many samples each rank is dealt, and how it cuts them into batches.

Batch norm refuses a batch of one sample. So none is made that the dataset's size does not force,
however many ranks there are.
"""

from collections.abc import Iterator, Sequence


def split(samples: int, sizes: Sequence[int]) -> list[int]:
    """Share an update among ranks with these batch sizes, in proportion."""
    shares = list(_in_proportion(samples, sizes))
    if samples < 2 or not any(map(_ends_in_one, shares, sizes)):
        return shares
    shares = [2 * pairs for pairs in _in_proportion(samples // 2, sizes)]
    taker = max(range(len(sizes)), key=lambda rank: (shares[rank] > 0, sizes[rank] != 2))
    shares[taker] += samples % 2
    return shares


def split_leftover(samples: int, sizes: Sequence[int]) -> list[int]:
    """Share what a lost rank had been dealt among so few that its batches get no smaller."""
    takers = 1
    while takers < len(sizes) and sum(sizes[:takers]) < samples:
        takers += 1
    return split(samples, sizes[:takers]) + [0] * (len(sizes) - takers)


def fill(wanted: Sequence[int], sizes: Sequence[int], samples: int, *, spare: bool) -> list[int]:
    """Give each rank what it has `wanted`, while the `samples` last.

    With `spare`, two are left for the next round where one would be.
    """
    shares = []
    for each in wanted:
        shares.append(share := min(max(each, 0), samples))
        samples -= share
    giver = max(range(len(shares)), key=shares.__getitem__)
    if shares[giver] > 2 and sizes[giver] > 2:
        single = next((r for r, share in enumerate(shares) if share == 1 and sizes[r] > 1), None)
        if single is not None:
            shares[single] += 1
        if single is not None or (spare and samples == 1):
            shares[giver] -= 1
    return shares


def even_batch(share: int, size: int) -> int:
    """The first of the fewest batches into which a share can be cut evenly."""
    return -(-share // -(-share // size)) if share else 0


def _ends_in_one(share: int, size: int) -> bool:
    return share % 2 == 1 if size == 2 else share == 1 and size > 1


def _in_proportion(samples: int, sizes: Sequence[int]) -> Iterator[int]:
    whole = sum(sizes)
    for size in sizes:
        part = -(-samples * size // whole)
        yield part
        samples, whole = samples - part, whole - size
