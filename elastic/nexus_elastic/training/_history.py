"""The validations so far, and what follows from them under the script's present rules."""

import math

import attrs

from ._options import Validation
from ._progress import Progress
from ._values import ValidationResult

_START = ValidationResult(epochs=0, steps=0, samples=0, metrics={})


@attrs.define
class History:
    rules: Validation | None
    results: list[ValidationResult] = attrs.Factory(list)

    def is_due(self, progress: Progress, *, is_end: bool) -> bool:
        last = self.results[-1] if self.results else _START
        if self.rules is None or progress.ledger.samples == last.samples:
            return False
        if is_end or not (every := self.rules.every):
            return is_end or progress.ledger.epoch > last.epochs
        return progress.steps // every != last.steps // every

    def metrics(self) -> list[float]:
        """The monitored ones."""
        return (
            [each.metrics[self.rules.monitor] for each in self._monitored()] if self.rules else []
        )

    def _monitored(self) -> list[ValidationResult]:
        return [each for each in self.results if self.rules and self.rules.monitor in each.metrics]

    def records(self, margin: float = 0) -> list[ValidationResult]:
        """Each that has improved on the record before it by more than `margin`."""
        sign = -1 if self.rules and self.rules.mode == "max" else 1
        records, least = [], math.inf
        for result, metric in zip(self._monitored(), self.metrics(), strict=True):
            if sign * metric < least - margin:
                records.append(result)
                least = sign * metric
        return records

    def has_run_out_of_patience(self) -> bool:
        if self.rules is None or self.rules.patience is None:
            return False
        if not (records := self.records(self.rules.min_delta)):  # No metric has been a number yet.
            return False
        since = records[-1].samples
        return sum(each.samples > since for each in self._monitored()) >= self.rules.patience
