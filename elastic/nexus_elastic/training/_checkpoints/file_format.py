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
from nexus_trio._internal import (
    REGISTERED,
    Builder,
    CannotBuild,
    has_parts,
    is_numeric,
    native,
    parse_dtype,
    spell_dtype,
    take_apart,
)
from nexus_trio.lowlevel import Array, as_array, check_value, is_tensor, named_dtype, to_tensor

from .._digest import bytes_of
from .._nested import on_host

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
    """Raises `Damaged`, or `ConfigError` if it takes a later release or a class to read the file.

    All of it is checked. But arrays that are not `wanted` are given as empty ones, and values of
    registered classes and opaque dtypes as None.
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
        try:
            return Contents(int(version), _Expander(arrays, wanted).expand(json.loads(text)))
        except CannotBuild as error:
            raise ConfigError(f"{path} cannot be loaded: {error}") from error.__cause__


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
    if type(value) in REGISTERED:
        _, head, items = take_apart(value)
        return {"registered": [path[1:], _flatten([head, list(items)], path, arrays)]}
    if isinstance(value, np.str_ | np.bytes_):  # As an array it would lose its trailing zeros.
        return {"numpy text": _flatten(value[:], path, arrays)}
    if isinstance(value, np.generic):
        return {"scalar": _flatten(np.asarray(value), path, arrays)}
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, bytes | bytearray):
        return {"bytes" if isinstance(value, bytes) else "bytearray": value.hex()}
    if isinstance(value, complex):
        return {"complex": [value.real, value.imag]}
    if has_parts(value) and type(value) not in (dict, list, tuple):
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
        return {"tensor": _flatten(as_array(on_host(value)), path, arrays)}
    try:
        check_value(value)
        array = as_array(value)
    except TypeError as error:
        raise TypeError(
            f"a checkpoint cannot hold {path.removeprefix('/')}. It takes what a message does: "
            f"{error}"
        ) from None
    if not is_numeric(array.dtype):
        array = array.astype(native(array.dtype), copy=False)
        parts = [spell_dtype(array.dtype), list(array.shape), np.asarray(bytes_of(array))]
        return {"opaque": [path[1:], _flatten(parts, path, arrays)]}
    if array.dtype.kind == "c":
        return {"parts": _flatten(np.stack([array.real, array.imag], -1), path, arrays)}
    name = path.removeprefix("/")
    if array.itemsize > 8:
        raise TypeError(f"a checkpoint cannot hold {name}, which is of long doubles")
    while name in arrays:
        name += "'"
    arrays[name] = np.asarray(array, array.dtype.newbyteorder("="), order="C")
    return {"array": name}


class _Expander:
    """The inverse of `_flatten`."""

    def __init__(self, arrays: Mapping[str, Array], wanted: Callable[[str], bool]) -> None:
        self._wanted = wanted
        builder = Builder()
        self._builders: dict[str, Callable[[Any], Any]] = {
            "array": arrays.__getitem__,
            "bytes": bytes.fromhex,
            "bytearray": bytearray.fromhex,
            "complex": lambda parts: complex(*parts),
            "container": lambda parts: builder.build(*parts),
            "dict": dict,
            "numpy text": lambda text: np.str_(text) if isinstance(text, str) else np.bytes_(text),
            "opaque": lambda parts: parts[2].view(parse_dtype(parts[0])).reshape(parts[1]),
            "parts": lambda parts: parts.view(f"c{2 * parts.itemsize}")[..., 0],
            "registered": lambda parts: builder.build("registered", *parts),
            "scalar": lambda array: None if array is None else array[()],
            "tensor": to_tensor,
            "tuple": tuple,
        }

    def expand(self, value: Any) -> Any:
        if isinstance(value, list):
            return list(map(self.expand, value))
        if not isinstance(value, dict):
            return value
        ((kind, inner),) = value.items()
        if kind in ("opaque", "registered"):  # Neither can be built from empty arrays.
            path, inner = inner
            if not self._wanted(path):
                return None
        return self._builders[kind](self.expand(inner))
