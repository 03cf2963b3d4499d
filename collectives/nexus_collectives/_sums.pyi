from nexus_trio.lowlevel import Array

def add(terms: list[Array], total: Array, divisor: float, portable: bool = False, /) -> None:
    """``total[...] = sum(terms) / divisor``, for contiguous arrays of one length.

    Raises `TypeError` unless all are float32, all float16 or all bfloat16, in native byte order.
    `total` may be one of the terms. `portable` makes it use the loop that other processors do.
    """
