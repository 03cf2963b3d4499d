"""How many ranks each host of a job starts with."""

import attrs


@attrs.frozen
class Layout:
    """`host` is the number of this one. Slots count through the hosts in their order."""

    counts: tuple[int, ...]
    host: int = 0

    @property
    def size(self) -> int:
        return sum(self.counts)

    @property
    def own_slots(self) -> range:
        return self.slots_of(self.host)

    def slots_of(self, host: int) -> range:
        first = sum(self.counts[:host])
        return range(first, first + self.counts[host])

    def __str__(self) -> str:
        return ",".join(map(str, self.counts if len(set(self.counts)) > 1 else self.counts[:1]))
