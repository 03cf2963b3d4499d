"""The checkpoint file. docs/training.md describes the format.

What one release has written, every later one reads. A change takes a new `FORMAT`, and a migration
in `read`.
"""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from nexus_trio import ConfigError
from nexus_trio.lowlevel import Array, as_array, is_tensor, named_dtype, to_tensor

FORMAT = 1

_VERSION, _STATE, _DIGEST = "nexus_trio.format", "nexus_trio.state", "nexus_trio.sha256"


class Damaged(Exception):
    """The file is not what was written."""


def write(path: Path, state: Any) -> None:
    """Raises `OSError`."""
    arrays: dict[str, Array] = {}
    text = json.dumps(_flatten(state, "", arrays))
    metadata = {_VERSION: str(FORMAT), _STATE: text, _DIGEST: _digest(str(FORMAT), text, arrays)}
    try:
        safetensors.numpy.save_file(arrays, path, metadata)
    except safetensors.SafetensorError as error:
        raise OSError(str(error)) from None


def check_storable(state: Any) -> None:
    """Raise `TypeError` now for what `write` would refuse, such as a set."""
    _flatten(state, "", {})


def read(path: Path) -> Any:
    """Raises `Damaged`, or `ConfigError` if a later release has written the file."""
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata, names = file.metadata() or {}, file.keys()
            if any(file.get_slice(name).get_dtype() == "BF16" for name in names):
                named_dtype("bfloat16")  # This teaches numpy the name.
            arrays = {name: file.get_tensor(name) for name in names}
    except (safetensors.SafetensorError, OSError, TypeError, ValueError) as error:
        raise Damaged(str(error)) from None
    version, text = metadata.get(_VERSION, ""), metadata.get(_STATE, "")
    if metadata.get(_DIGEST) != _digest(version, text, arrays):
        raise Damaged("its checksum is wrong")
    if version != str(FORMAT):
        raise ConfigError(
            f"{path} has the format {version}, and this release reads formats up to {FORMAT}. "
            "Upgrade nexus-trio."
        )
    return _expand(json.loads(text), arrays)


def _digest(version: str, text: str, arrays: Mapping[str, Array]) -> str:
    layouts = [[name, arrays[name].dtype.name, arrays[name].shape] for name in sorted(arrays)]
    digest = hashlib.sha256(json.dumps([version, text, layouts]).encode())
    for name in sorted(arrays):
        digest.update(arrays[name].reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def _flatten(value: Any, path: str, arrays: dict[str, Array]) -> Any:
    """`value` as JSON, in which an object has one key and stands for what JSON lacks."""
    if isinstance(value, np.generic) and not isinstance(value, str | bytes):
        return {"scalar": _flatten(np.asarray(value), path, arrays)}
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, bytes | bytearray):
        return {"bytes": value.hex()}
    if isinstance(value, complex):
        return {"complex": [value.real, value.imag]}
    if isinstance(value, Mapping):
        pairs = [[_flatten(x, f"{path}/{k}", arrays) for x in (k, v)] for k, v in value.items()]
        return {"dict": pairs}
    if isinstance(value, list | tuple):
        items = [_flatten(item, f"{path}/{index}", arrays) for index, item in enumerate(value)]
        return items if isinstance(value, list) else {"tuple": items}
    if is_tensor(value):
        return {"tensor": _flatten(as_array(value), path, arrays)}
    try:
        array = as_array(value)
    except TypeError as error:
        raise TypeError(
            f"a checkpoint cannot hold {path.removeprefix('/')}. It takes arrays, numbers, str, "
            f"bytes, lists, tuples and dicts: {error}"
        ) from None
    if array.dtype.kind == "c":
        return {"parts": _flatten(np.stack([array.real, array.imag], -1), path, arrays)}
    name = path.removeprefix("/")
    while name in arrays:
        name += "'"
    arrays[name] = np.asarray(array, array.dtype.newbyteorder("="), order="C")
    return {"array": name}


def _expand(value: Any, arrays: Mapping[str, Array]) -> Any:
    if isinstance(value, list):
        return [_expand(item, arrays) for item in value]
    if not isinstance(value, dict):
        return value
    ((kind, inner),) = value.items()
    return {
        "array": arrays.__getitem__,
        "bytes": bytes.fromhex,
        "complex": lambda parts: complex(*parts),
        "dict": dict,
        "parts": lambda parts: parts.view(f"c{2 * parts.itemsize}")[..., 0],
        "scalar": lambda array: array[()],
        "tensor": to_tensor,
        "tuple": tuple,
    }[kind](_expand(inner, arrays))  # type: ignore[operator]
