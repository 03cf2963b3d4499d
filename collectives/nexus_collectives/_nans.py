"""Makes the NaNs of a result that several ranks have computed the same on all of them."""

import numpy as np

from nexus_trio.lowlevel import Array


def unify_nans(result: Array) -> None:
    """Give every NaN of a flat array in host memory the bits of `numpy.nan`.

    Processors agree on whether a result is a NaN, but not on its sign and payload. Even numpy's
    loops for two generations of x86 keep different ones of two NaN operands.
    """
    if type(result) is not np.ndarray or result.dtype.kind in "biu":
        return
    values = result.view(result.real.dtype) if result.dtype.kind == "c" else result
    if (nans := np.isnan(values)).any():
        values[nans] = np.nan
