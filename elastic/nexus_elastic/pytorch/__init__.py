"""An ordinary PyTorch loop that goes on while ranks die and join."""

from ._run import Run, open_run

__all__ = ["Run", "open_run"]
