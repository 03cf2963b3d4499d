"""From places in an epoch to a batch. The jobs here run in a thread, or in a worker process."""

import traceback
from typing import Any, NamedTuple

import numpy as np
import trio

from .._errors import TrainingError
from .._models.generators import Generators
from .._models.protocols import Model
from .._nested import copy_arrays
from .._options import Options
from .cache import CachedDataset
from .indexed import Indexed
from .ledger import Spans
from .pool import SamplePool
from .shards import Shards, Stream
from .sketch import Portrait, Sketch, sketch
from .source import End, Rows, Source
from .watch import attributes


class Key(NamedTuple):
    """What to load: these places of an epoch, but for the samples that are left out."""

    epoch: int
    spans: Spans
    left_out: tuple[int, ...] = ()


class Loaded(NamedTuple):
    data: Any
    indices: list[int]
    lengths: dict[int, int]  # Of the shards that this load has read to their end.


class Unreadable(NamedTuple):
    """Why a batch has not been loaded. It is only text, so that it can travel."""

    summary: str
    traceback: str
    indices: list[int]  # Those that fail by themselves, once it has been diagnosed.

    def as_error(self, text: str) -> TrainingError:
        error = TrainingError(text, samples=self.indices)
        error.add_note(self.traceback)
        return error


class Loader:
    """One thread at a time uses it. Unless it is for `training`, it keeps the samples' order."""

    def __init__(
        self,
        dataset: Any,
        model: Model,
        generators: Generators,
        options: Options,
        *,
        training: bool,
    ) -> None:
        ordering = options if training else None
        self.source: Source = (
            Stream(dataset, ordering, generators)
            if isinstance(dataset, Shards)
            else Indexed(dataset, ordering, generators)
        )
        self.is_pool = isinstance(dataset, SamplePool)
        if options.num_workers and training and isinstance(dataset, SamplePool | CachedDataset):
            raise ValueError(
                f"a {type(dataset).__name__} keeps its samples in this process, so workers would "
                "not serve it: leave num_workers at 0"
            )
        if self.is_pool:
            generators.seed_without_entropy(options.seed, "pool")
            dataset._fill(model)
        self.model = model
        self.generators = generators
        self._purpose = "load" if training else "load for validation"
        self._options = options
        self._transform = options.transform if training else None
        self.worker_init_fn = getattr(options.data_loader, "worker_init_fn", None)
        self.parts = (dataset, self._transform, options.collate_fn)
        # Every worker would draw the same from a generator of theirs, and again in each epoch.
        self._own_generators = generators.apart_from(x for _, x in attributes(self.parts))

    def seed(self, key: Key) -> None:
        self.generators.seed(self._purpose, key.epoch, key.spans[0][0])

    @trio.lowlevel.disable_ki_protection
    def load(self, key: Key) -> Loaded | End | Unreadable:
        lengths = self.source.lengths if isinstance(self.source, Stream) else {}
        known = len(lengths)
        self._own_generators.seed(self._purpose, key.epoch, key.spans[0][0])
        try:
            whole = not (self._transform or self._options.collate_fn)
            rows = self.source.read(key.spans, key.left_out, whole=whole)
            if isinstance(rows, End):
                return rows
            data = self._make_batch(rows, key.epoch) if rows.indices else None
        except Exception as error:
            return _unreadable(error)
        news = dict(list(lengths.items())[known:]) if len(lengths) > known else {}
        return Loaded(data, rows.indices, news)

    def _make_batch(self, rows: Rows, epoch: int) -> Any:
        """The program's functions may use their buffers again, while this batch waits."""
        if rows.samples is None:
            return rows.batch if self.is_pool else copy_arrays(rows.batch)
        samples = self._transformed(rows, epoch)
        if self._options.collate_fn is None:
            return self.model.collate(samples)
        batch = self._options.collate_fn(samples)
        return copy_arrays(batch) if self._options.data_loader is None else batch

    def _transformed(self, rows: Rows, epoch: int) -> list[Any]:
        assert rows.samples is not None
        if (transform := self._transform) is None:
            return rows.samples
        return [
            transform(sample, np.random.default_rng([*key, epoch, self._options.seed]))
            for sample, *key in zip(rows.samples, rows.indices, rows.repeats, strict=True)
        ]

    def load_seeded(self, key: Key) -> Loaded | End | Unreadable:
        """For where nothing else draws from the generators meanwhile."""
        self.seed(key)
        return self.load(key)

    def diagnose(self, key: Key) -> Unreadable | None:
        """Load a batch again, and if that fails, its samples one by one."""
        if not isinstance(failure := self.load_seeded(key), Unreadable):
            return None
        indices, errors = [], {}
        try:
            for index, read in self.source.one_by_one(key.spans, key.left_out):
                indices.append(index)
                try:
                    self._transformed(read(), key.epoch)
                except Exception as error:
                    errors[index] = _unreadable(error)
        except Exception:  # The failure names the shard.
            return failure._replace(summary=f"a shard cannot be read: {failure.summary}")
        if not errors:
            why = f"the {self.source.describe(indices)} make no batch: {failure.summary}"
            return failure._replace(summary=why)
        first = next(iter(errors.values()))
        why = f"{self.source.describe(list(errors))} cannot be read: {first.summary}"
        return Unreadable(why, first.traceback, sorted(errors))

    def sketch(self) -> Sketch:
        return sketch(self._probe(thorough=True))

    def portray(self) -> Portrait:
        return [None if each is None else sketch([each]) for each in self._probe(thorough=False)]

    def _probe(self, *, thorough: bool) -> list[Any]:
        if isinstance(fingerprint := getattr(self.source.dataset, "fingerprint", None), str):
            return [fingerprint]
        self.generators.seed("probe")
        return self.source.probe(thorough=thorough)


def _unreadable(error: Exception) -> Unreadable:
    summary = " ".join("".join(traceback.format_exception_only(error)).split())
    texts = (summary[:1000], "".join(traceback.format_exception(error))[-10_000:])
    summary, trace = (each.encode(errors="backslashreplace").decode() for each in texts)
    return Unreadable(summary, trace, [])
