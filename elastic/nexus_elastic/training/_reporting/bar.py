"""The progress bar. It is one line that ends in a carriage return, so a launcher can relay it."""

import datetime
import io
import math
import os
import sys

from nexus_trio._internal import Training

_WIDTH = 20


def is_on_terminal() -> bool:
    return os.isatty(2) or "NEXUS_LAUNCHER_ON_TERMINAL" in os.environ


def draw(training: Training, ranks: int, end: str) -> None:
    from rich.console import Console  # Only the rank that draws pays for these imports.
    from rich.progress_bar import ProgressBar
    from rich.table import Table

    epochs, total, left = training.epochs, training.total_steps, training.seconds_left
    cells: list[str | ProgressBar] = [f"epoch {training.epoch + 1}{f'/{epochs}' if epochs else ''}"]
    if total:
        done = min(training.step, total)
        cells += [ProgressBar(total, done, width=_WIDTH), f"{done / total:4.0%}"]
    else:
        cells.append(f"step {training.step}")
    cells += [
        f"loss {math.nan if training.loss is None else training.loss:<9.4g}",
        f"{ranks} rank(s)",
    ]
    if left:
        cells.append(f"{datetime.timedelta(seconds=round(left))} left")
    line = Table.grid(padding=(0, 1))
    line.add_row(*cells)
    text = io.TextIOWrapper(io.BytesIO(), sys.stderr.encoding)  # rich draws what that can encode.
    console = Console(file=text, force_terminal=is_on_terminal(), width=200)
    with console.capture() as capture:
        console.print(line)
    print(capture.get().rstrip(), end=end, file=sys.stderr, flush=True)
