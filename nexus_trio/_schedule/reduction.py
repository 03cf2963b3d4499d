"""The arithmetic of a reduction: in C where there is a kernel for it, and otherwise by numpy.

For the named operators both give the same bits, on any processor. Processors agree on whether a
result is a NaN, but not on its sign and payload, so every NaN gets the bits of `numpy.nan`.
"""

from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from .._arrays.host import Array
from .._compiled import native

_KERNEL_NAMES: dict[np.ufunc, str] = {
    np.add: "sum",
    np.multiply: "prod",
    np.minimum: "min",
    np.maximum: "max",
    np.bitwise_and: "and",
    np.bitwise_or: "or",
    np.bitwise_xor: "xor",
}
_PARTS = {"complex64": "float32", "complex128": "float64"}
_CHOICES: dict[np.ufunc, np.ufunc] = {np.minimum: np.less, np.maximum: np.greater}


@attrs.frozen(eq=False)
class Reduction:
    """An operator on one dtype.

    Attributes:
        accumulator: The dtype of partial results.
        divisor: What a mean divides its total by.
        commutes: Whether ranks may be combined in any order. It is so for the named operators.
        reproducible: Whether two ranks that compute the same thing are sure to get the same bytes.
            That is not so where numpy's code differs by processor, or where the dtype has padding.
    """

    name: str
    ufunc: np.ufunc
    accumulator: np.dtype[Any]
    divisor: int | None
    commutes: bool
    reproducible: bool
    _kernels: dict[np.dtype[Any], int | None] = attrs.field(factory=dict, init=False)

    def kernel(self, dtype: np.dtype[Any]) -> int | None:
        """The number of the C kernel for operands of `dtype`, if there is one."""
        if dtype not in self._kernels:
            is_plain_sum = self.ufunc is np.add and self.divisor is None
            name = _PARTS.get(dtype.name, dtype.name) if is_plain_sum else dtype.name
            operator = _KERNEL_NAMES.get(self.ufunc, "")
            self._kernels[dtype] = native and native.find_kernel(operator, name)
        return self._kernels[dtype]

    def divisor_for(self, *, finish: bool) -> int:
        """What a step divides by. Only the one that finishes a mean does."""
        return (finish and self.divisor) or 1

    def combine(self, operands: list[Array], result: Array, *, finish: bool = True) -> None:
        """All are flat and contiguous, and have one dtype. `result` may be any operand."""
        divisor = self.divisor_for(finish=finish)
        if type(result) is np.ndarray and (kernel := self.kernel(result.dtype)) is not None:
            native.combine(kernel, divisor, operands, result)
        elif self.commutes:
            with np.errstate(all="ignore"):  # As in C, an overflow only gives infinity.
                self._combine_in_numpy(operands, result, divisor)
                unify_nans(result)
        else:
            self._combine_in_numpy(operands, result, divisor)

    def _combine_in_numpy(self, operands: list[Array], result: Array, divisor: int) -> None:
        total = result
        if result.dtype != self.accumulator or any(
            np.may_share_memory(each, result) for each in operands[2:]
        ):
            total = np.empty(len(result), self.accumulator, like=result)
        self._fold(operands, total)
        if divisor != 1:
            np.divide(total, divisor, out=total)
        if total is not result:
            result[...] = total

    def _fold(self, operands: Sequence[Array], total: Array) -> None:
        """`total` may be one of the first two operands, if it has their dtype."""
        partial = operands[0]
        if len(operands) == 1 or partial.dtype != total.dtype:
            total[...] = partial
            partial = total
        is_choice = self.ufunc in _CHOICES and total.dtype.kind == "f" and type(total) is np.ndarray
        for operand in operands[1:]:
            if is_choice:  # Which of 0.0 and -0.0 the ufunc keeps depends on the processor.
                keep = _CHOICES[self.ufunc](partial, operand) | np.isnan(partial)
                total[...] = np.where(keep, partial, operand)
            elif len(total) == 1:  # In place, numpy would use another loop, which gives other bits.
                total[...] = self.ufunc(partial, operand)
            else:
                self.ufunc(partial, operand, out=total)
            partial = total


def unify_nans(result: Array) -> None:
    """Give every NaN of a flat array the bits of `numpy.nan`. It leaves GPU arrays alone."""
    if type(result) is not np.ndarray or result.dtype.kind in "biumM":
        return
    values = result.view(result.real.dtype) if result.dtype.kind == "c" else result
    if (nans := np.isnan(values)).any():
        values[nans] = np.nan
