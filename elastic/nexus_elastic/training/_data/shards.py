"""`Shards`, and the `Source` that reads them.

An epoch is one stream: the shards one after another, in an order of its own. That is cut into
blocks, and each block is shuffled. So a place always means the same sample, and the ledger serves
streams as it does other datasets. A rank reads through the blocks that hold its places, and passes
over any shard whose length it knows.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import islice
from typing import Any

import attrs
import numpy as np

from .._checks import check_function, plain, whole
from .._models.generators import Generators
from .._nested import copy_arrays
from .._options import Options
from .ledger import UNKNOWN, Spans
from .order import frozen_generator, permutation
from .source import End, Rows, Single

_PLAIN_BLOCK = 256  # Samples, where they are not shuffled.
_PROBES = 16


def _listed(shards: Any) -> tuple[Any, ...]:
    if isinstance(shards, str | bytes | set | frozenset) or not isinstance(shards, Iterable):
        raise TypeError(f"shards must be a list, in one order on all ranks, not {shards!r:.60}")
    if not (listed := tuple(shards)):
        raise ValueError("there are no shards")
    return listed


@attrs.frozen(kw_only=True, eq=False)
class Shards:
    """A dataset that is a stream, in parts that can each be read again.

    Args:
        shards: Whatever `read` takes, such as paths, in the same order on all ranks.
        read: ``read(shard)`` iterates over a shard's samples, the same ones each time. A rank also
            passes over those of the others, so costly work belongs in `transform`.
        lengths: How many samples each has, if that is known.
        shuffle: The shards come in a new order in each epoch, and their samples are shuffled in
            blocks of so many. With 0 all comes in its own order.
    """

    shards: tuple[Any, ...] = attrs.field(kw_only=False, converter=_listed)
    read: Callable[[Any], Iterable[Any]] = attrs.field(kw_only=False)
    lengths: Sequence[int] | None = None
    shuffle: int = attrs.field(default=4096, converter=plain, validator=whole(0))

    def __attrs_post_init__(self) -> None:
        check_function("read", self.read)
        lengths = self.lengths
        if lengths is not None and (len(lengths) != len(self.shards) or min(lengths) < 0):
            raise ValueError(f"lengths must be {len(self.shards)} counts, one for each shard")


class Stream:
    """Without `options` the samples come in their own order, as validation takes them."""

    def __init__(self, shards: Shards, options: Options | None, generators: Generators) -> None:
        if options and (
            options.augment != 1 or options.order is not None or options.max_unreadable
        ):
            raise ValueError("augment, order and max_unreadable need an index, which Shards lack")
        self.dataset = shards
        self._generators: Generators | None = (
            generators  # Until `read` has been seen to spare them.
        )
        self._seed = options.seed if options else 0
        self._shuffle = shards.shuffle if options else 0
        self._block_size = self._shuffle or _PLAIN_BLOCK
        given = () if shards.lengths is None else map(int, shards.lengths)
        self.lengths = dict(enumerate(given))  # By shard. More are learnt by reading.
        self.size = self.own_size()
        self.prepare(0)

    def settings(self) -> dict[str, Any]:
        count = len(self.dataset.shards)
        return {"seed": self._seed, "number of shards": count, "shuffle": self._shuffle}

    def own_size(self) -> int:
        lengths = self.lengths
        return sum(list(lengths.values())) if len(lengths) == len(self.dataset.shards) else UNKNOWN

    def prepare(self, epoch: int) -> bytes:
        count = len(self.dataset.shards)
        self._epoch = epoch
        self._order = permutation(self._seed, epoch, count) if self._shuffle else np.arange(count)
        self._blocks: dict[int, dict[int, tuple[int, Any]]] = {}  # By place: index and sample.
        self._cursor = (0, 0)  # The open shard's turn in `_order`, and the index of its first.
        self._open: Iterator[Any] | None = None
        self._offset = 0  # In the open shard.
        return b""

    def read(self, spans: Spans, left_out: Collection[int], *, whole: bool) -> Rows | End:
        """It gives copies, since `transform` may change them and a place may come again."""
        indices, samples = [], []
        for place in (place for start, stop in spans for place in range(start, stop)):
            number = place // self._block_size
            if number not in self._blocks and place < self.own_size():
                self._blocks = {n: each for n, each in self._blocks.items() if n == number - 1}
                self._blocks[number] = self._read_block(number)
            if place not in self._blocks.get(number, ()):
                return End(self.own_size())
            index, sample = self._blocks[number][place]
            indices.append(index)
            samples.append(copy_arrays(sample))
        return Rows(indices, [0] * len(indices), samples)

    def one_by_one(self, spans: Spans, left_out: Collection[int]) -> Iterator[Single]:
        if isinstance(rows := self.read(spans, left_out, whole=False), Rows):
            for index, sample in zip(rows.indices, rows.samples or (), strict=True):
                yield index, partial(Rows, [index], [0], [sample])

    def _read_block(self, number: int) -> dict[int, tuple[int, Any]]:
        start, samples = number * self._block_size, list[Any]()
        turn, first = self._cursor if start >= self._cursor[1] else (0, 0)
        while turn < len(self._order):
            shard, offset = int(self._order[turn]), start + len(samples) - first
            if offset < self.lengths.get(shard, UNKNOWN):
                if self._open is None or self._cursor[0] != turn or self._offset > offset:
                    self._cursor, self._open, self._offset = (turn, first), self._iterate(shard), 0
                samples += self._take(offset, self._block_size - len(samples))
                if len(samples) == self._block_size:
                    break
            turn, first = turn + 1, first + self.lengths[shard]
        mix = np.arange(len(samples))
        if self._shuffle:
            frozen_generator(self._seed, self._epoch, number).shuffle(mix)
        return {start + at: (start + n, samples[n]) for at, n in enumerate(mix.tolist())}

    def _take(self, offset: int, count: int) -> list[Any]:
        samples, self._open = self._open, None  # After an error it is opened again.
        assert samples is not None
        position = self._generators and self._generators.position()
        taken = list(islice(samples, offset - self._offset, offset - self._offset + count))
        if position != (self._generators and self._generators.position()):
            raise ValueError(
                "`read` draws random numbers, so ranks would not see the same stream. Leave "
                "shuffling to Shards, and do all else that is random in `transform`."
            )
        self._generators = None
        self._open, self._offset = samples, offset + count
        return taken

    def _iterate(self, shard: int) -> Iterator[Any]:
        """It learns the shard's length, and holds it to the one that is known."""
        name, known, count = self.dataset.shards[shard], self.lengths.get(shard), 0
        try:
            samples = iter(self.dataset.read(name))
            for sample in samples:
                count += 1
                if count == known and (extra := sum(1 for _ in islice(samples, 1))):
                    count += extra  # Nothing would ask for the one after the last.
                    break
                yield sample
        except Exception as error:
            error.add_note(f"in the shard {name!r:.200}, after {count} samples")
            raise
        if known not in (None, count):
            found = f"over {known}" if known is not None and count > known else count
            raise ValueError(
                f"the shard {name!r:.200} has {found} samples, but should have {known}. Each "
                "call of `read` must give the same ones."
            )
        self.lengths[shard] = count

    def probe(self, *, thorough: bool) -> list[Any]:
        self._open = None  # A shard's readers may share a position.
        shards = self.dataset.shards
        return [self._first_of(shard) for shard in shards[:: -(-len(shards) // _PROBES)]]

    def _first_of(self, shard: Any) -> Any:
        with ExitStack() as stack:
            try:
                readers = [iter(self.dataset.read(shard)) for _ in range(2)]
                for reader in readers:
                    stack.callback(getattr(reader, "close", int))
                if readers[0] is not readers[1]:
                    return next(readers[0], None)
            except Exception:  # It is named when its turn comes.
                return None
        raise ValueError(
            f"the shard {shard!r:.200} can be read only once. Each call of `read` must begin anew."
        )

    def describe(self, indices: Sequence[int]) -> str:
        parts, first = [], 0
        for shard in self._order.tolist():
            stop = first + self.lengths.get(shard, UNKNOWN)
            if within := sorted(index - first for index in indices if first <= index < stop):
                parts.append(f"{within} of the shard {self.dataset.shards[shard]!r:.200}")
            if (first := stop) > max(indices, default=-1):
                break
        return f"samples {' and '.join(parts)}"

    def state_dict(self) -> dict[str, Any]:
        return {"lengths": dict(self.lengths)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.lengths = state["lengths"] | self.lengths
