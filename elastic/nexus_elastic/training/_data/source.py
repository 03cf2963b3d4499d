"""What loading needs of a dataset, whether it has an index or is a stream."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

from .ledger import Spans


class Rows(NamedTuple):
    """The samples at some places. A dataset with ``get_batch`` gives them as a `batch`."""

    indices: list[int]
    repeats: list[int]  # Under `augment`: which appearance of its sample each one is.
    samples: list[Any] | None = None
    batch: Any = None


class End(NamedTuple):
    """Some of the places lie past the end of a stream, which has this `size`."""

    size: int


Single: TypeAlias = tuple[int, Callable[[], Rows]]  # A sample's index, and how to read it.


class Source(Protocol):
    @property
    def dataset(self) -> Any: ...

    @property
    def size(self) -> int:
        """The places in an epoch, or `UNKNOWN`."""

    def own_size(self) -> int:
        """The same, as far as this rank has found out by now."""

    def settings(self) -> dict[str, Any]:
        """Those that say which sample is where."""

    def prepare(self, epoch: int) -> bytes:
        """Work out the order. For one of the program's own, return its digest."""

    def read(self, spans: Spans, left_out: Collection[int], *, whole: bool) -> Rows | End:
        """In the prepared epoch. Only with `whole` may the result be a batch."""

    def one_by_one(self, spans: Spans, left_out: Collection[int]) -> Iterator[Single]:
        """The same samples, to find those that cannot be read."""

    def probe(self, *, thorough: bool) -> list[Any]:
        """Some samples by which to know the dataset, with None for any that cannot be read.

        If it is `thorough`, they cover all of one that is quick to read.
        """

    def describe(self, indices: Sequence[int]) -> str: ...

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...
