"""Refuses subclasses, which would arrive as their base class: without a unit, a mask or methods."""

import array
import sys
from collections.abc import Iterator, MappingView
from typing import Any

import numpy as np

# How to turn an instance of a subclass into one of the base class.
_CONVERSIONS: dict[type, str] = {
    np.ndarray: "numpy.asarray(x)",
    array.array: "numpy.asarray(x)",
    np.generic: "x.item()",
    **{
        base: f"{base.__name__}(x)"
        for base in (int, float, complex, str, bytes, bytearray, list, tuple, dict, set, frozenset)
    },
}
_PYTHON_SCALARS = (bool, int, float, complex)
_BUFFERS = (array.array, bytes, bytearray)


def refusal(value: object, conversion: str | None = None) -> TypeError:
    """The error for an instance of a subclass."""
    if conversion is None and hasattr(type(value), "__members__"):  # An enum.
        conversion = "x.value"
    if conversion is None:
        conversion = next(how for base, how in _CONVERSIONS.items() if isinstance(value, base))
    return TypeError(
        f"this {type(value).__name__} is of a subclass, and would lose the state and behaviour "
        f"that it adds. Admit it with nexus_trio.register_type({type(value).__name__}"
        f"{'' if _has_fields(value) else ', encode, decode'}), or if its contents are all that you "
        f"need, pass {conversion}"
    )


def _has_fields(value: object) -> bool:
    """Whether `register_type` would need no functions for it."""
    marks = ("__members__", "_fields", "__dataclass_fields__", "__attrs_attrs__")
    return any(hasattr(type(value), mark) for mark in marks)


def not_plain_data(value: object) -> TypeError:
    """The error for an instance of any other class."""
    name = type(value).__name__
    if isinstance(value, Iterator | MappingView):
        return TypeError(f"expected an array or plain data, not {name}: pass list(x)")
    return TypeError(
        f"expected an array or plain data, not {name}: nothing is pickled. Admit it with "
        f"nexus_trio.register_type({name}{'' if _has_fields(value) else ', encode, decode'})"
    )


def check_scalar(value: Any) -> None:
    """For a Python or numpy number."""
    if type(value) not in _PYTHON_SCALARS and not (
        isinstance(value, np.generic) and type(value) is value.dtype.type
    ):
        raise refusal(value)


def check_array(value: Any) -> None:
    """Memory maps and parameters are welcome. What they add is about this process alone."""
    kind = type(value)
    if isinstance(value, np.ndarray):
        if kind not in (np.ndarray, np.memmap):
            is_masked = is_instance(value, "numpy.ma", "MaskedArray")
            raise refusal(value, "x.filled(), or x.data and x.mask" if is_masked else None)
    elif is_instance(value, "torch", "Tensor"):
        torch = sys.modules["torch"]
        if kind not in (torch.Tensor, torch.nn.Parameter):
            is_sharded = hasattr(value, "full_tensor")  # A DTensor, which has no memory of its own.
            plain = "x.as_subclass(torch.Tensor)"
            raise refusal(value, "x.to_local() or x.full_tensor()" if is_sharded else plain)
    elif isinstance(value, _BUFFERS):
        if kind not in _BUFFERS:
            raise refusal(value)
    elif is_instance(value, "cupy", "ndarray") and kind is not sys.modules["cupy"].ndarray:
        raise refusal(value, "x.view(type=cupy.ndarray)")


def is_class(kind: type, library: str, name: str) -> bool:
    """Whether it is that class of a library, which this does not import."""
    return kind is getattr(sys.modules.get(library), name, None)


def is_instance(value: object, library: str, name: str) -> bool:
    """Of a class in a library, which this does not import."""
    kind = getattr(sys.modules.get(library), name, None)
    return kind is not None and isinstance(value, kind)
