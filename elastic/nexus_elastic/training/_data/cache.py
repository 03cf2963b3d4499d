"""`CachedDataset`."""

import logging
import operator
import os
import tempfile
import threading
import weakref
from pathlib import Path
from typing import Any

import numpy as np

from nexus_trio.lowlevel import Array, decode_value, encode_value

from .._options import PathLike
from .indexed import dataset_size, read_samples

_BOOKKEEPING = 256  # The bytes that Python needs for each entry.

logger = logging.getLogger("nexus_trio")


class CachedDataset:
    """Keeps the samples of a dataset that is slow to read. They must be arrays or plain data.

    The first `max_bytes` of them stay in memory. None is ever evicted: every epoch reads each
    sample once in a new order, so no other choice would hit more often. The rest go to a file in
    `spill_dir`, if one is given. That file has no name, and so never outlives the process.

    Each read gives a new copy, which a transform may change.
    """

    def __init__(
        self, dataset: Any, *, max_bytes: int = 2**30, spill_dir: PathLike | None = None
    ) -> None:
        self._size = dataset_size(dataset)
        self._room = operator.index(max_bytes)
        if self._room < 0:
            raise ValueError(f"max_bytes must be at least 0, but is {max_bytes}")
        self._dataset = dataset
        self._lock = threading.Lock()
        self._held: dict[int, Array] = {}
        self._pid = os.getpid()
        self._is_spilling = spill_dir is not None
        self._end = 0
        self._extents: dict[int, tuple[int, int]] = {}  # In the file: offset and length.
        if spill_dir is not None:
            Path(spill_dir).mkdir(parents=True, exist_ok=True)
            self._file = tempfile.TemporaryFile(dir=spill_dir, buffering=0)  # noqa: SIM115
            weakref.finalize(self, self._file.close)

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, index: int) -> Any:
        index = range(self._size)[operator.index(index)]
        if (encoded := self._held.get(index)) is not None:
            return decode_value(encoded.copy())
        if index in self._extents:
            offset, length = self._extents[index]
            stored = bytearray(os.pread(self._file.fileno(), length, offset))
            return decode_value(np.frombuffer(stored, np.uint8))
        (sample,) = read_samples(self._dataset, [index])
        try:
            encoded = encode_value(sample)
        except TypeError as error:
            raise TypeError(f"sample {index} cannot be cached: {error}") from None
        with self._lock:
            self._keep(index, encoded)
        return decode_value(encoded.copy())

    def _keep(self, index: int, encoded: Array) -> None:
        if encoded.size + _BOOKKEEPING <= self._room:
            self._room -= encoded.size + _BOOKKEEPING
            self._held[index] = encoded
        elif self._is_spilling and os.getpid() == self._pid:  # A forked child shares the file.
            try:
                if os.pwrite(self._file.fileno(), encoded.data, self._end) < encoded.size:
                    raise OSError("the disk is full")
            except OSError as error:
                self._is_spilling = False
                logger.warning("CachedDataset spills no more samples: %s", error)
            else:
                self._extents[index] = self._end, encoded.size
                self._end += encoded.size
