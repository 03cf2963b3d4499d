"""A view as Prometheus's metrics."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from prometheus_client.metrics_core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from .._operator.status import RankStatus
from .view import View

_RANK = ("rank", "host", "pid")


class ViewCollector(Collector):
    def __init__(self, current: Callable[[], View]) -> None:
        self._current = current

    def collect(self) -> Iterator[Metric]:
        view = self._current()
        status, training = view.status, view.status.training
        yield _gauge("up", "Whether the job is running.", [((), view.is_live)])
        if not view.is_live:
            return
        yield _gauge("ranks", "The members of its world.", [((), len(status.ranks))])
        kinds = [([status.verdict.kind], 1)] if status.verdict else []
        yield _gauge("verdict", "1 for the kind that holds.", kinds, ["kind"])
        yield from _of_ranks(status.ranks)
        if training is None:
            return
        for name, text, value in [
            ("step", "The steps committed.", training.step),
            ("planned_steps", "The steps of the whole run.", training.total_steps),
            ("loss", "Of the last update.", training.loss),
            ("samples_per_second", "Of all ranks.", training.throughput),
            ("seconds_left", "At the present speed.", training.seconds_left),
        ]:
            yield _gauge(f"training_{name}", text, [((), value)])
        scalars = [([name], points[-1].value) for name, points in view.history.scalars.items()]
        yield _gauge("training_scalar", "The program's own, lately.", scalars, ["name"])


def _of_ranks(ranks: list[RankStatus]) -> Iterator[Metric]:
    def rows(read: Callable[[RankStatus], float | None]) -> list[tuple[list[str], float | None]]:
        return [([str(each.rank), each.host, str(each.pid)], read(each)) for each in ranks]

    gauges: list[tuple[str, str, Callable[[RankStatus], float | None]]] = [
        ("answers", "Whether it has answered.", lambda x: x.answers),
        ("call_seconds", "How long it has been in its call.", lambda x: x.seconds if x.call else 0),
        (
            "waiting_ratio",
            "The share of recent time in which it waited.",
            lambda x: x.waiting_share,
        ),
        ("memory_bytes", "Resident.", lambda x: x.memory),
        (
            "samples_per_second",
            "While it does not wait.",
            lambda x: x.pace.speed if x.pace else None,
        ),
        ("pool_queued", "Its tasks that wait.", lambda x: x.load.queued if x.load else None),
        ("pool_running", "Its slots in use.", lambda x: x.load.running if x.load else None),
    ]
    for name, text, read in gauges:
        yield _gauge(f"rank_{name}", text, rows(read), _RANK)
    counters: list[tuple[str, str, Callable[[RankStatus], float | None]]] = [
        ("cpu_seconds", "Of its process.", lambda x: x.cpu_seconds),
        (
            "sent_bytes",
            "To the present members.",
            lambda x: sum(x.bytes_sent) if x.answers else None,
        ),
    ]
    for name, text, read in counters:
        yield _filled(CounterMetricFamily(f"nexus_rank_{name}", text, labels=_RANK), rows(read))


Rows = Iterable[tuple[Sequence[str], float | None]]


def _gauge(name: str, text: str, rows: Rows, labels: Sequence[str] = ()) -> Metric:
    return _filled(GaugeMetricFamily(f"nexus_{name}", text, labels=labels), rows)


def _filled(family: GaugeMetricFamily | CounterMetricFamily, rows: Rows) -> Metric:
    for labels, value in rows:
        if value is not None:
            family.add_metric(labels, float(value))
    return family
