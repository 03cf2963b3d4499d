"""The checkpoint file. docs/checkpoints.md describes the format.

What one release has written, every later one reads. A change takes a new `FORMAT`, and a step in
`migration.py`.
"""

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors
import safetensors.numpy
import xxhash

from nexus_trio import ConfigError
from nexus_trio._internal import CONTAINERS, Builder, take_apart
from nexus_trio.lowlevel import Array, as_array, is_tensor, named_dtype, to_tensor

from .._digest import bytes_of

FORMAT = 2

_VERSION, _STATE, _STAMP = "nexus_trio.format", "nexus_trio.state", "nexus_trio.stamp"
_DIGEST = "nexus_trio.xxh128"
_HASHES: dict[str, Callable[[], Any]] = {
    _DIGEST: xxhash.xxh3_128,
    "nexus_trio.sha256": hashlib.sha256,  # Format 1's.
}

_Layout = tuple[str, str, tuple[int, ...]]  # A tensor's name, dtype and shape.


class Damaged(Exception):
    """The file is not what was written."""


class Stamp(NamedTuple):
    """Which run has written a file, and how far it was. The `revision` begins with the samples."""

    session: str
    revision: tuple[int, ...]


class Contents(NamedTuple):
    format: int
    state: Any


def write(path: Path, state: Any, stamp: Stamp) -> None:
    """Raises `OSError`, or `TypeError` for what a checkpoint cannot hold."""
    arrays: dict[str, Array] = {}
    text, version = json.dumps(_flatten(state, "", arrays)), str(FORMAT)
    layouts = [(name, arrays[name].dtype.name, arrays[name].shape) for name in sorted(arrays)]
    hasher = _begin_hash(_DIGEST, version, text, layouts)
    for name in sorted(arrays):
        hasher.update(bytes_of(arrays[name]))
    metadata = {_VERSION: version, _STATE: text, _STAMP: json.dumps(stamp)}
    try:
        safetensors.numpy.save_file(arrays, path, metadata | {_DIGEST: hasher.hexdigest()})
    except safetensors.SafetensorError as error:
        raise OSError(str(error)) from None


def check_storable(state: Any) -> None:
    """Raise `TypeError` now for what `write` would refuse."""
    _flatten(state, "", {})


def read(path: Path, wanted: Callable[[str], bool] = lambda name: True) -> Contents:
    """Raises `Damaged`, or `ConfigError` if a later release has written the file.

    All of it is checked, but the arrays that are not `wanted` are given as empty ones.
    """
    with _opened(path) as file:
        metadata, names, arrays = file.metadata() or {}, sorted(file.keys()), {}
        version, text = metadata.get(_VERSION, ""), metadata.get(_STATE, "")
        kind = next((each for each in _HASHES if each in metadata), None)
        if kind is not None:
            hasher = _begin_hash(kind, version, text, [_layout(file, name) for name in names])
            for name in names:
                hasher.update(bytes_of(array := file.get_tensor(name)))
                is_kept = wanted(name) or array.size <= 2  # Or it may be a number.
                arrays[name] = array if is_kept else array[:0].copy()
            if metadata[kind] != hasher.hexdigest():
                raise Damaged("its checksum is wrong")
        if version.isdecimal() and int(version) > FORMAT:
            raise ConfigError(
                f"{path} has the format {version}, and this release reads formats up to {FORMAT}. "
                "Upgrade nexus-trio."
            )
        if kind is None:
            raise Damaged("it has no checksum")
        return Contents(int(version), _expand(json.loads(text), arrays, Builder()))


def read_stamp(path: Path) -> Stamp | None:
    """None if it has none, or cannot be opened. This is quick, and checks nothing."""
    try:
        with _opened(path) as file:
            session, revision = json.loads((file.metadata() or {})[_STAMP])
            return Stamp(str(session), tuple(map(int, revision)))
    except Damaged:
        return None


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            yield file
    except (safetensors.SafetensorError, OSError, LookupError, TypeError, ValueError) as error:
        raise Damaged(str(error)) from None


def _layout(file: Any, name: str) -> _Layout:
    piece = file.get_slice(name)
    code = piece.get_dtype()  # Such as F32, I8, U16, BF16 or BOOL.
    kind = {"F": "float", "I": "int", "U": "uint", "BF": "bfloat", "BOOL": "bool"}
    letters = code.rstrip("0123456789")
    # That also teaches numpy the name of bfloat16.
    return name, named_dtype(kind[letters] + code[len(letters) :]).name, piece.get_shape()


def _begin_hash(kind: str, version: str, text: str, layouts: list[_Layout]) -> Any:
    (hasher := _HASHES[kind]()).update(json.dumps([version, text, layouts]).encode())
    return hasher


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
    if isinstance(value, CONTAINERS) and type(value) not in (dict, list, tuple):
        with suppress(TypeError):  # Any other subclass is saved as its base.
            kind, head, items = take_apart(value)
            return {"container": _flatten([kind, head, list(items)], path, arrays)}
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
            f"a checkpoint cannot hold {path.removeprefix('/')}. It takes what a message does: "
            f"{error}"
        ) from None
    if array.dtype.kind == "c":
        return {"parts": _flatten(np.stack([array.real, array.imag], -1), path, arrays)}
    name = path.removeprefix("/")
    if array.itemsize > 8:
        raise TypeError(f"a checkpoint cannot hold {name}, which is of long doubles")
    while name in arrays:
        name += "'"
    arrays[name] = np.asarray(array, array.dtype.newbyteorder("="), order="C")
    return {"array": name}


def _expand(value: Any, arrays: Mapping[str, Array], builder: Builder) -> Any:
    if isinstance(value, list):
        return [_expand(item, arrays, builder) for item in value]
    if not isinstance(value, dict):
        return value
    ((kind, inner),) = value.items()
    return {
        "array": arrays.__getitem__,
        "bytes": bytes.fromhex,
        "complex": lambda parts: complex(*parts),
        "container": lambda parts: builder.build(*parts),
        "dict": dict,
        "parts": lambda parts: parts.view(f"c{2 * parts.itemsize}")[..., 0],
        "scalar": lambda array: array[()],
        "tensor": to_tensor,
        "tuple": tuple,
    }[kind](_expand(inner, arrays, builder))  # type: ignore[operator]
