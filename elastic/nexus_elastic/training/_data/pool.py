"""`SamplePool`."""

from typing import Any

import numpy as np

from nexus_trio.lowlevel import is_tensor

from .._errors import TrainingError
from .._models.protocols import Model
from .._nested import leaves, map_leaves
from .indexed import dataset_size, read_samples

_CHUNK = 256  # Samples that are in host memory at one time.


class SamplePool:
    """Keeps a whole dataset in the model's own memory, and takes each batch from there.

    The first run that gets it reads each sample once, and moves it to the model's device. Samples
    must be arrays and numbers, in containers of one structure, and equal in shape and dtype.
    """

    def __init__(self, dataset: Any) -> None:
        self._size = dataset_size(dataset)
        self._dataset = dataset
        self._columns: Any = None  # In the structure of a batch.
        self._home: object = None

    def __len__(self) -> int:
        return self._size

    def get_batch(self, indices: list[int]) -> Any:
        """A new batch, on the model's device."""
        if self._columns is None:
            raise RuntimeError(
                "a SamplePool is filled by the run that it is given to: pass it whole"
            )
        return map_leaves(lambda column: column[indices], self._columns)

    def _fill(self, model: Model) -> None:
        home = getattr(model.place(np.zeros(1)), "device", None), type(model)
        if home == self._home:
            return
        self._columns = self._home = columns = None
        for start in range(0, self._size, _CHUNK):
            indices = list(range(start, min(start + _CHUNK, self._size)))
            chunk = model.place(model.collate(self._read(indices)))
            if columns is None:
                columns = map_leaves(self._allocate, chunk)
            if _layout(chunk) != _layout(columns):
                raise ValueError(
                    f"a SamplePool needs samples that are alike, but the first is "
                    f"{_layout(columns)}, and sample {start} is {_layout(chunk)}"
                )
            for (_, column), (_, part) in zip(leaves(columns), leaves(chunk), strict=True):
                column[start : start + len(indices)] = part
        self._columns, self._home = columns, home

    def _read(self, indices: list[int]) -> list[Any]:
        try:
            return read_samples(self._dataset, indices)
        except Exception:
            for index in indices:
                try:
                    read_samples(self._dataset, [index])
                except Exception as error:
                    text = f"sample {index} cannot be read into the pool: {error!r}"
                    raise TrainingError(text, samples=[index]) from error
            raise

    def _allocate(self, part: Any) -> Any:
        if is_tensor(part):
            return part.new_empty((self._size, *part.shape[1:]))
        if isinstance(part, np.ndarray):
            return np.empty((self._size, *part.shape[1:]), part.dtype)
        raise TypeError(f"a SamplePool holds arrays and numbers, not a {type(part).__name__}")


def _layout(batch: Any) -> list[str]:
    return [f"{path} {x.dtype}{tuple(x.shape[1:])}".strip() for path, x in leaves(batch)]
