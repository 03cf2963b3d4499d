"""`all_reduce_compressed`."""

from typing import TypeVar

import numpy as np

from nexus_trio import Communicator
from nexus_trio._internal import JOURNALS, is_numeric, unify_nans
from nexus_trio.lowlevel import GpuArray, as_array, decode_value, describe_array, encode_value

from ._broadcast import broadcast_bytes
from ._compressors import Compressor
from ._operators import resolve_reduction

T = TypeVar("T")


async def all_reduce_compressed(
    comm: Communicator, x: T, compressor: Compressor, op: str = "sum", *, tag: int = 0
) -> T:
    """Replace `x` with the ``sum`` or ``mean`` of what `compressor` keeps of each rank's `x`.

    Every rank gets the same bytes. NaN and infinity always get through at once. If the call fails
    or is cancelled, `x` and the compressor's residual are untouched.

    Each rank's payload is broadcast in turn and added as it comes, so memory does not grow with the
    number of ranks. That is p log p steps at most, and for payloads of m bytes m(p - 1) on average.
    Compressors work in numpy, so a GPU array is copied to host memory and back.
    """
    async with comm.open_call(tag) as call:
        target = as_array(x, writable=True)
        array = await target.download() if isinstance(target, GpuArray) else target
        if op not in ("sum", "mean"):
            raise ValueError(f"op must be 'sum' or 'mean', not {op!r}")
        if array.dtype.kind in "biuc" or not is_numeric(array.dtype):
            raise TypeError(f"only real floats can be compressed, not {array.dtype}")
        if isinstance(compressor, type) or not hasattr(compressor, "add_to"):
            raise TypeError(f"compressor must be an object such as TopK(0.01), not {compressor!r}")
        for journal in JOURNALS.get():
            journal.before_change(compressor)
        reduction = resolve_reduction(op, array.dtype, call.size)
        values = array.astype(reduction.accumulator, order="C").reshape(-1)
        if (residual := compressor.residual) is not None:
            if (residual.shape, residual.dtype) != (array.shape, values.dtype):
                raise ValueError(
                    f"this compressor holds a residual of {describe_array(residual)}, but x is "
                    f"{describe_array(array)}: use one compressor for each array"
                )
            values += residual.reshape(-1)
        name = type(compressor).__name__
        await call.begin(f"all_reduce_compressed({describe_array(array)}, {name}, op={op})")

        # What is not finite goes beside the payload: in the residual it would stay for ever.
        odd_indices = np.flatnonzero(~np.isfinite(values))
        odd_values = values[odd_indices]
        values[odd_indices] = 0
        payload = compressor.compress(values)
        mine = encode_value([payload, odd_indices, odd_values])
        total = np.zeros_like(values)
        compressor.add_to(total, payload)
        values -= total

        total[...] = 0
        for rank in range(call.size):
            own = mine if rank == call.rank else None
            encoded = await broadcast_bytes(call, own, rank, roll_call=False)
            payload, odd_indices, odd_values = decode_value(encoded)
            compressor.add_to(total, payload)
            total[odd_indices] += odd_values
        if reduction.divisor is not None:
            total /= reduction.divisor
        unify_nans(total)
        if not reduction.reproducible:  # A ufunc leaves the padding of a long double as it is.
            total = np.positive(total, out=np.zeros_like(total))
    array[...] = total.reshape(array.shape)
    if isinstance(target, GpuArray):
        await target.store(array)
    compressor.residual = values.reshape(array.shape)
    return x
