"""Turns a message's value into bytes and back, without pickle and without copying its arrays.

The body of a message is its arrays, each starting at a multiple of 16 bytes, and then an envelope:
the value in MessagePack, with a reference in place of each array. A `bytes` value is its own body,
and has no envelope. A GPU array has its place in the body like any other, whichever way its pieces
travel, and its reference names its library.
"""

import functools
import hashlib
import math
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np
from msgspec.msgpack import Ext

from .._errors import NexusError, ProtocolError
from .._transport import MAX_PAYLOAD
from .containers import BAD_PARTS, CONTAINERS, Builder, contents, has_parts, take_apart
from .dtypes import BYTE, DType, has_gaps, is_numeric, parse_dtype, spell_dtype
from .gpu.array import GpuArray
from .gpu.libraries import empty_on_gpu
from .host import (
    Array,
    NotAnArray,
    as_array,
    describe_array,
    is_tensor,
    read_bytes,
    read_elements,
    to_tensor,
)
from .registry import REGISTERED, CannotBuild
from .subclasses import check_scalar, not_plain_data, refusal

MAX_NESTING = 100  # Containers inside the outermost, which may be one of ours.
NO_FIT = bytes(16)
ON_GPU = b"\xff" * 16  # The fit of whatever holds a GPU array.

_ALIGNMENT = 16
SMALL = 32 * 1024  # Pieces below this size are cheaper to copy together than to send one by one.
_ARRAY, _TENSOR, _SCALAR, _TUPLE, _COMPLEX, _BIG_INT, _DICT, _CUDA_TENSOR, _CUPY = range(9)
_CONTAINER, _BYTEARRAY, _NUMPY_TEXT = range(9, 12)
_LIBRARIES = {_CUDA_TENSOR: "torch", _CUPY: "cupy"}
_CODES = {library: code for code, library in _LIBRARIES.items()}
_NATIVE = frozenset({type(None), bool, float, str, bytes})
_NATIVE_INTS = range(-(2**63), 2**64)
_NOT_ARRAYS = (type(None), int, float, complex, str, bytes, bytearray, np.generic)
_TOO_DEEP = f"a message nests at most {MAX_NESTING} deep"

_encode = msgspec.msgpack.encode
_Count = Annotated[int, msgspec.Meta(ge=0)]
_Shape = Annotated[tuple[_Count, ...], msgspec.Meta(max_length=64)]  # That is numpy's limit.
_decode_reference = msgspec.msgpack.Decoder(tuple[_Count, str, _Shape]).decode
_decode_complex = msgspec.msgpack.Decoder(tuple[float, float]).decode


class Packed(NamedTuple):
    """A value that is ready to be sent, or a buffer that is ready to be filled."""

    arrays: list[Array]
    offsets: list[int]
    data_size: int
    envelope: bytes
    fit: bytes  # Equal for a message and a buffer that takes its bytes as they are.

    @property
    def size(self) -> int:
        return self.data_size + len(self.envelope)

    def pieces(self) -> Iterator[memoryview | GpuArray]:
        """The body in one or more pieces, each small enough for a frame. None cuts a number."""
        pending = bytearray()
        position = 0
        for array, offset in zip(self.arrays, self.offsets, strict=True):
            pending += bytes(offset - position)
            position = offset + array.nbytes
            apart = array.nbytes >= SMALL or type(array) is not np.ndarray or has_gaps(array.dtype)
            if not apart:
                pending += array.tobytes()
            if pending and (apart or len(pending) >= SMALL):
                yield memoryview(pending)
                pending = bytearray()
            if apart:
                yield from _cut(array)
        pending += self.envelope
        if pending or not position:
            for start in range(0, len(pending) or 1, MAX_PAYLOAD):
                yield memoryview(pending)[start : start + MAX_PAYLOAD]


def _cut(array: Array) -> Iterator[memoryview | GpuArray]:
    if not is_numeric(array.dtype):
        yield from _cut_opaque(array)
        return
    step = MAX_PAYLOAD // array.itemsize
    for start in range(0, array.size, step):
        if array.flags.c_contiguous:
            piece = array.reshape(-1)[start : start + step]
        else:
            piece = np.empty(min(step, array.size - start), array.dtype, like=array)
            read_elements(array, start, piece)
        yield piece if isinstance(piece, GpuArray) else piece.view(np.uint8).data


def _cut_opaque(array: Array) -> Iterator[memoryview]:
    lies_as_sent = array.flags.c_contiguous and not has_gaps(array.dtype)
    for start in range(0, array.nbytes, MAX_PAYLOAD):
        count = min(MAX_PAYLOAD, array.nbytes - start)
        if lies_as_sent:
            yield array.reshape(-1).view(BYTE)[start : start + count].data
        else:
            yield read_bytes(array, array.dtype, start, count).data


def pack(value: Any) -> Packed:
    """Raises `TypeError` if `value` is not an array, bytes or plain data."""
    packer = _Packer()
    if type(value) is bytes:
        packer.place(np.frombuffer(value, np.uint8))
        return packer.finish(b"", listed=False)
    skeleton = packer.flatten(value, 0)
    listed = isinstance(value, list | tuple) and type(value) not in REGISTERED
    only_arrays = all(map(_is_array, value)) if listed else _is_array(value)
    return packer.finish(_encode(skeleton), listed=listed if only_arrays else None)


def check_value(value: Any) -> None:
    """Raise what sending `value` would. No array is copied."""
    pack(value)


def pack_buffer(buffer: Any) -> Packed:
    """Lay out an array, or a list of arrays, as a message that fits it would be."""
    packer = _Packer()
    listed = isinstance(buffer, list | tuple)
    for each in buffer if listed else [buffer]:
        packer.place(as_array(each, writable=True))
    return packer.finish(b"", listed=listed)


def copy_into(buffer: Any, value: Any) -> None:
    """Copy a received value to a buffer. Raises `ValueError` first if their layouts differ."""
    for target, source in pair_up(buffer, value):
        np.copyto(target, source)


def pair_up(buffer: Any, value: Any) -> list[tuple[Array, Array]]:
    """Each array of a buffer, with that of a received value. Raises `ValueError`."""
    expected, found = _describe(buffer), _describe(value)
    if expected != found:
        raise ValueError(f"the message is {found}, but the buffer is {expected}")
    if not isinstance(buffer, list | tuple):
        buffer, value = [buffer], [value]
    return list(zip(map(as_array, buffer), map(as_array, value), strict=True))


def _describe(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_describe, value))}]"
    if _is_array(value) or isinstance(value, bytes | bytearray):
        return describe_array(as_array(value))
    return f"a {type(value).__name__}"


def _is_array(value: object) -> bool:
    """Whether a value can only be an array. `as_array` has the last word."""
    return type(value) is np.ndarray or not (isinstance(value, _NOT_ARRAYS) or has_parts(value))


def _are_native(items: Sequence[Any]) -> bool:
    """Whether MessagePack takes all as they are. That saves a long list a call for each."""
    kinds = set(map(type, items))
    if kinds == {int}:
        return min(items) in _NATIVE_INTS and max(items) in _NATIVE_INTS
    return kinds <= _NATIVE


class _Packer:
    def __init__(self) -> None:
        self._arrays: list[Array] = []
        self._offsets: list[int] = []
        self._size = 0
        self._on_gpu = False

    def place(self, array: Array) -> int:
        offset = self._size + -self._size % _ALIGNMENT
        self._arrays.append(array)
        self._offsets.append(offset)
        self._size = offset + array.nbytes
        if type(array) is not np.ndarray:
            self._on_gpu = True
        return offset

    def finish(self, envelope: bytes, *, listed: bool | None) -> Packed:
        layout = tuple((array.dtype, array.shape) for array in self._arrays)
        fit = ON_GPU if self._on_gpu else NO_FIT if listed is None else _fit(listed, layout)
        return Packed(self._arrays, self._offsets, self._size, envelope, fit)

    def flatten(self, value: Any, depth: int) -> Any:
        """`value` in the types that MessagePack has."""
        if type(value) in _NATIVE or (type(value) is int and value in _NATIVE_INTS):
            return value
        if _is_array(value):
            return self._reference(_TENSOR if is_tensor(value) else _ARRAY, value)
        if has_parts(value):
            if depth > MAX_NESTING:
                raise ValueError(f"{_TOO_DEEP}, and cannot hold itself")
            return self._flatten_container(value, depth + 1)
        if type(value) is bytearray:
            return self._reference(_BYTEARRAY, value)
        if type(value) in (np.str_, np.bytes_):
            return Ext(_NUMPY_TEXT, _encode(value[:]))
        if isinstance(value, str | bytes | bytearray):
            raise refusal(value)
        check_scalar(value)
        if isinstance(value, np.generic):
            return self._reference(_SCALAR, np.asarray(value))
        if isinstance(value, complex):
            return Ext(_COMPLEX, _encode((value.real, value.imag)))
        return Ext(_BIG_INT, value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True))

    def _flatten_container(self, value: Any, depth: int) -> Any:
        if type(value) in (list, tuple):
            items = value if _are_native(value) else [self.flatten(item, depth) for item in value]
            return items if type(value) is list else Ext(_TUPLE, _encode(items))
        if isinstance(value, dict | set | frozenset) and type(value) not in REGISTERED:
            for key in filter(_is_array, value):
                self.flatten(key, depth)  # It raises with better advice, unless it is an array.
                raise TypeError("the keys of a dict or the items of a set must be plain data")
        if type(value) is dict:
            pairs = [[self.flatten(each, depth) for each in pair] for pair in value.items()]
            if any(isinstance(key, Ext) for key, _ in pairs):
                return Ext(_DICT, _encode(pairs))
            return dict(pairs)
        name, head, inside = take_apart(value)
        # Only the program's own attributes of a dict count as nested. Other heads are ours.
        head = self.flatten(head, depth - 1 if type(head) is dict else 0)
        parts = [head, *(self.flatten(item, depth) for item in inside)]
        return Ext(_CONTAINER, _encode([name, *parts]))

    def _reference(self, code: int, value: Any) -> Ext:
        try:
            array = as_array(value)
        except NotAnArray:
            raise not_plain_data(value) from None
        if isinstance(array, GpuArray):
            code = _CODES[array.library]
        return Ext(code, _encode((self.place(array), spell_dtype(array.dtype), array.shape)))


@functools.lru_cache(maxsize=256)
def _fit(listed: bool, layout: tuple[tuple[DType, tuple[int, ...]], ...]) -> bytes:
    description = _encode((listed, [(spell_dtype(dtype), shape) for dtype, shape in layout]))
    return hashlib.blake2b(description, digest_size=len(NO_FIT)).digest()


def on_host(library: str, array: Array) -> Any:
    """What a GPU array arrives as, in a process that has no GPU for it."""
    return to_tensor(array) if library == "torch" else array


def _upload(library: str, array: Array) -> Any:
    if (target := empty_on_gpu(library, array.shape, array.dtype)) is None:
        return on_host(library, array)
    target[...] = array
    return target.native


def unpack(
    envelope: bytes | bytearray, data: memoryview, for_gpu: Callable[[str, Array], Any] = _upload
) -> Any:
    """The value in `envelope`. Its arrays are views of `data`, or what `for_gpu` makes of one."""

    builder = Builder()

    def decode(encoded: Any) -> Any:
        return msgspec.msgpack.decode(encoded, ext_hook=expand)

    def expand(code: int, encoded: memoryview) -> Any:
        if code == _TUPLE:
            return tuple(decode(encoded))
        if code == _DICT:
            return dict(decode(encoded))
        if code == _COMPLEX:
            return complex(*_decode_complex(encoded))
        if code == _BIG_INT:
            return int.from_bytes(encoded, "little", signed=True)
        if code == _CONTAINER:
            name, head, *items = decode(encoded)
            return builder.build(name, head, items)
        if code == _NUMPY_TEXT:
            text = decode(encoded)
            return np.str_(text) if isinstance(text, str) else np.bytes_(text)
        if code not in (_ARRAY, _TENSOR, _SCALAR, _BYTEARRAY, *_LIBRARIES):
            raise ValueError(f"it holds an extension of the unknown type {code}")
        offset, name, shape = _decode_reference(encoded)
        array = np.frombuffer(data, parse_dtype(name), math.prod(shape), offset).reshape(shape)
        if code in _LIBRARIES:
            return for_gpu(_LIBRARIES[code], array)
        if code == _BYTEARRAY:
            return bytearray(array.data)
        return array if code == _ARRAY else to_tensor(array) if code == _TENSOR else array[()]

    try:
        value = decode(envelope)
    except RecursionError:
        raise ProtocolError(_TOO_DEEP) from None
    except CannotBuild as error:
        raise ProtocolError(str(error)) from error.__cause__
    except (msgspec.DecodeError, *BAD_PARTS) as error:
        raise ProtocolError(f"a message cannot be decoded: {error}") from error
    if len(envelope) > MAX_NESTING:  # Each level takes a byte at least.
        _check_nesting(value)
    return value


def _check_nesting(value: Any) -> None:
    level = [value] if isinstance(value, CONTAINERS) else []
    for _ in range(MAX_NESTING + 1):
        if not level:
            break
        inside = list(chain.from_iterable(map(contents, level)))
        kinds = {kind for kind in set(map(type, inside)) if issubclass(kind, CONTAINERS)}
        level = [each for each in inside if type(each) in kinds] if kinds else []
    if level:
        raise ProtocolError(_TOO_DEEP)


def encode_value(value: Any) -> Array:
    """Anything that can be a message, as one array of bytes. GPU arrays need `stage_value`."""
    packed = pack([value])  # In a list, so that even bytes have an envelope.
    if packed.fit == ON_GPU:
        raise TypeError("this value cannot hold GPU arrays: copy them to host memory first")
    return _join(list(packed.pieces()), packed.data_size)


async def stage_value(value: Any) -> Array:
    """As `encode_value`, but it waits for GPU arrays to be copied to host memory."""
    packed = pack([value])
    pieces = [await in_host_memory(piece) for piece in packed.pieces()]
    return _join(pieces, packed.data_size)


async def in_host_memory(piece: memoryview | GpuArray) -> memoryview:
    return (await piece.download()).view(np.uint8).data if isinstance(piece, GpuArray) else piece


def _join(pieces: list[Any], data_size: int) -> Array:
    encoded = bytearray().join([*pieces, data_size.to_bytes(8, "little")])
    return np.frombuffer(encoded, np.uint8)


def decode_value(encoded: Array) -> Any:
    """The inverse of `encode_value`. Arrays in the value are views of `encoded`.

    Raises `NexusError` if `encoded` is damaged, or nests too deep.
    """
    data = encoded.data
    data_size = int.from_bytes(data[-8:], "little")
    try:
        match unpack(bytes(data[data_size:-8]), data[:data_size]):
            case [value]:
                return value
        raise ProtocolError("it is not in a list of one")
    except ProtocolError as error:
        raise NexusError(f"another rank's value is refused: {error}") from error.__cause__
