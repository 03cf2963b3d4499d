"""`load_weights`, and whether a state fits a model."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from nexus_trio import ConfigError

from .._models.adapt import adapt_model
from .._models.protocols import Model
from .._options import PathLike, check_equal, to_path
from . import file_format
from .folder import find_newest, list_checkpoints
from .migration import migrate

logger = logging.getLogger("nexus_trio")


def load_weights(
    model: Any, path: PathLike, *, best: bool = False, state: str | None = None
) -> None:
    """Load a checkpoint's weights into `model`, as for inference. It needs no world or optimizer.

    Args:
        model: As `train` takes it. It may be wrapped otherwise, as by `torch.compile`.
        path: A checkpoint, or a `save_path`, of which the newest good one is taken.
        best: Take that of the best validation in the `save_path`.
        state: Load this entry of the run's `state` instead, such as ``"ema"``, through the
            ``load_state_dict`` of `model`.
    """
    prefixes = ("model/", "extra/") if state is None else (f"state/{state}",)
    saved, whose = _read(to_path(path), best, lambda name: name.startswith(prefixes))
    if state is not None:
        if state not in saved["state"]:
            raise ConfigError(f"{whose} has no state {state!r}, but {list(saved['state'])}")
        model.load_state_dict(saved["state"][state])
        return
    adapted = adapt_model(model)
    check_layout(adapted, saved, f"in {whose}", "It is another model.")
    adapted.write_extra(saved["extra"] or {})
    for name, value in saved["model"].items():
        adapted.write(name, value)


def _read(path: Path, best: bool, wanted: Callable[[str], bool]) -> tuple[dict[str, Any], Path]:
    if not path.exists():
        raise ConfigError(f"there is no file or folder {path}")
    if path.is_dir():
        found = find_newest(path, (lambda name: False) if best else wanted)
        if found.path is None:
            raise ConfigError(
                "\n".join([*found.damaged.values(), f"{path} has no good checkpoint"])
            )
        for sentence in found.damaged.values():
            logger.warning("%s. %s stands in for it.", sentence, found.path)
        if not best:
            return found.state, found.path
        if not (records := found.state["records"]):
            raise ConfigError(f"the run in {path} has had no validation, so none is the best")
        if records[-1] not in (files := list_checkpoints(path)):
            raise ConfigError(f"{path} lacks the best checkpoint, that of {records[-1]} samples")
        path = files[records[-1]]
    elif best:
        raise ValueError(f"best=True needs the whole save_path, but {path} is a file")
    try:
        return migrate(file_format.read(path, wanted)), path
    except file_format.Damaged as error:
        raise ConfigError(f"{path} is damaged: {error}") from None


def check_layout(model: Model, saved: dict[str, Any], whose: str, advice: str) -> None:
    """Half-precision parameters may be stored as float32, so dtypes are not compared."""
    names, extra = [*model.params, *model.buffers], saved["extra"]
    if extra is None:  # Format 1 lacks it, and any buffers that a wrapper has renamed.
        names = [name for name in names if name in saved["model"] or name in model.params]
    else:
        own, theirs = ({"extra state": sorted(each)} for each in (model.read_extra(), extra))
        check_equal(own, theirs, whose, advice)
    shapes = {f"shape of {name}": model.read(name).shape for name in names}
    check_equal(
        shapes, {f"shape of {n}": x.shape for n, x in saved["model"].items()}, whose, advice
    )
