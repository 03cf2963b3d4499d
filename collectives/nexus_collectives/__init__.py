"""Collective operations over any `nexus_trio.Communicator`.

Every rank of the communicator makes the same calls, in the same order on each tag. No call returns
before all ranks have entered it with matching arguments. A call that fails, by a mismatch, a
refused argument or a cancellation, fails alone: the next one works.
"""

import importlib as _importlib
import typing as _typing

if _typing.TYPE_CHECKING:
    from ._all_reduce import all_reduce
    from ._barrier import barrier
    from ._broadcast import broadcast
    from ._compressed import all_reduce_compressed
    from ._compressors import Compressor, Quantize8, RandomK, TopK
    from ._gather import all_gather, gather
    from ._many import all_reduce_many
    from ._reduce import reduce, reduce_scatter
    from ._scan import exclusive_scan, scan
    from ._scatter import all_to_all, scatter
    from ._start import Handle, start
    from ._values import (
        all_gather_values,
        all_reduce_value,
        all_to_all_values,
        broadcast_value,
        gather_values,
        scatter_values,
        split,
    )

__all__ = [
    "Compressor",
    "Handle",
    "Quantize8",
    "RandomK",
    "TopK",
    "all_gather",
    "all_gather_values",
    "all_reduce",
    "all_reduce_compressed",
    "all_reduce_many",
    "all_reduce_value",
    "all_to_all",
    "all_to_all_values",
    "barrier",
    "broadcast",
    "broadcast_value",
    "exclusive_scan",
    "gather",
    "gather_values",
    "reduce",
    "reduce_scatter",
    "scan",
    "scatter",
    "scatter_values",
    "split",
    "start",
]

# Names load on first use, since every `import torch` imports this package for its backend.
_MODULES = {
    "Compressor": "._compressors",
    "Handle": "._start",
    "Quantize8": "._compressors",
    "RandomK": "._compressors",
    "TopK": "._compressors",
    "all_gather": "._gather",
    "all_gather_values": "._values",
    "all_reduce": "._all_reduce",
    "all_reduce_compressed": "._compressed",
    "all_reduce_many": "._many",
    "all_reduce_value": "._values",
    "all_to_all": "._scatter",
    "all_to_all_values": "._values",
    "barrier": "._barrier",
    "broadcast": "._broadcast",
    "broadcast_value": "._values",
    "exclusive_scan": "._scan",
    "gather": "._gather",
    "gather_values": "._values",
    "reduce": "._reduce",
    "reduce_scatter": "._reduce",
    "scan": "._scan",
    "scatter": "._scatter",
    "scatter_values": "._values",
    "split": "._values",
    "start": "._start",
}

if not _typing.TYPE_CHECKING:  # Or a type checker would accept any name.

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = globals()[name] = getattr(_importlib.import_module(_MODULES[name], __name__), name)
        return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
