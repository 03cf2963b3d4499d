from nexus_trio.lowlevel import Array

def add(
    kind: int, terms: list[Array], total: Array, divisor: float, portable: bool = False, /
) -> None:
    """``total[...] = sum(terms) / divisor``, for contiguous arrays of one length.

    `kind` is 0 for float32, 1 for float16 and 2 for bfloat16. `total` may be one of the terms.
    `portable` makes it use the loop that other processors do.
    """
