"""The dtypes that can be sent, and their names.

Numbers and bool are what the named operators combine. Any other dtype without objects is *opaque*:
records, dates, durations and text. Those travel as plain bytes, so an element may have any size.
"""

import functools
import hashlib
import re
from collections.abc import Iterator
from itertools import accumulate
from typing import Annotated, Any, TypeAlias, cast

import msgspec
import numpy as np

DType: TypeAlias = np.dtype[Any]

BYTE: DType = np.dtype(np.uint8)

_NUMERIC = frozenset(np.dtype(code).type for code in "?bBhHiIlLqQefdgFDG")
_DEEPEST_RECORD = 32
_LONGEST_NAME = 200
_SIMPLE = re.compile(r"[<>|]([biufcSUV]\d+|[mM]8(\[([1-9]\d*)?[a-zA-Z]+\])?)")
_EXTENSION = re.compile(r"([<>|])([a-z]{3}\w+)")  # Of ml_dtypes, such as bfloat16.

_Count = Annotated[int, msgspec.Meta(ge=0)]


class _Field(msgspec.Struct, array_like=True):
    name: str
    title: str | None
    offset: _Count
    dtype: "str | _Record"
    shape: tuple[_Count, ...]


class _Record(msgspec.Struct, array_like=True):
    itemsize: _Count
    is_aligned: bool
    fields: list[_Field]


def bfloat16() -> DType:
    return _extension("bfloat16")


@functools.cache
def _extension(name: str) -> DType:
    import ml_dtypes  # Only on demand: it takes longer to import than all the rest together.

    kind = getattr(ml_dtypes, name, None)
    if not (isinstance(kind, type) and issubclass(kind, np.generic)):
        raise TypeError(f"ml_dtypes has no dtype {name!r}")
    return np.dtype(kind)


def is_numeric(dtype: DType) -> bool:
    """Whether it is of numbers or bool, and not opaque."""
    return dtype.type in _NUMERIC or dtype.type.__name__ == "bfloat16"


def check_dtype(dtype: DType) -> None:
    """Raises `TypeError` unless arrays of it can be sent."""
    if dtype.type in _NUMERIC:
        return
    if dtype.hasobject:
        advice = "x.astype('U100'), with the width of its longest text, or " * (dtype.kind in "TO")
        raise TypeError(
            f"an array of dtype {dtype} holds pointers, and nothing is pickled. Pass {advice}"
            "x.tolist()"
        )
    if not dtype.itemsize:
        raise TypeError(f"the elements of dtype {dtype} have no bytes. Pass the array's shape")
    spell_dtype(dtype)


def native(dtype: DType) -> DType:
    """The same in this machine's byte order."""
    return dtype if dtype.isnative and dtype.names is None else dtype.newbyteorder("=")


def has_gaps(dtype: DType) -> bool:
    """Whether a record has bytes outside its fields.

    They may be padding. But in a view such as ``table[["x", "z"]]`` they are the other fields,
    which must be neither sent nor overwritten.
    """
    if dtype.names is None or is_numeric(dtype):
        return False
    end = 0
    for _, field, offset, _ in sorted(_fields(dtype), key=lambda each: each[2]):
        if offset > end or has_gaps(field.base):
            return True
        end = max(end, offset + field.itemsize)
    return end < dtype.itemsize


def _fields(record: Any) -> list[tuple[str, DType, int, object]]:
    """The name, dtype, offset and title of each."""
    entries: Iterator[Any] = ((name, *record.fields[name], None) for name in record.names)
    return [(name, dtype, offset, title) for name, dtype, offset, title, *_ in entries]


# Names for people, and for the signatures of calls


@functools.lru_cache(maxsize=1024)
def dtype_name(dtype: DType) -> str:
    """Such as ``float32`` or ``U5``. Only byte order is left out, and it has bounded length."""
    if dtype.kind in "SU" or (issubclass(dtype.type, np.void) and dtype.names is None):
        return dtype.str[1:]
    if dtype.names is None or is_numeric(dtype):
        return dtype.name
    fields = _fields(dtype)
    offsets = [*(offset for _, _, offset, _ in fields), dtype.itemsize]
    in_order = offsets == [0, *accumulate(field.itemsize for _, field, _, _ in fields)]
    words = [
        f"{name}: {dtype_name(field.base)}{field.shape or ''}{'' if in_order else f' at {offset}'}"
        for name, field, offset, _ in fields
    ]
    text = f"{{{', '.join(words)}}}{'' if in_order else f' in {dtype.itemsize} bytes'}"
    if len(encoded := text.encode(errors="replace")) <= _LONGEST_NAME:
        return text
    start = encoded[:_LONGEST_NAME].decode(errors="ignore")
    return f"{start}... {hashlib.blake2b(encoded, digest_size=8).hexdigest()}}}"


def named_dtype(name: str) -> DType:
    """The inverse of `dtype_name`, but not for records. Raises `TypeError`."""
    if name == "bfloat16":
        return bfloat16()
    check_dtype(dtype := np.empty(0, name).dtype)
    return dtype


# The spelling on the wire and in checkpoints


def spell_dtype(dtype: DType) -> str:
    """All of it, such as ``<f4``, ``<M8[ns]`` or ``<bfloat16``. A record is spelt in JSON."""
    if dtype.names is None or is_numeric(dtype):
        return _spell_simple(dtype)
    return msgspec.json.encode(_spell(dtype, 0)).decode()


@functools.lru_cache(maxsize=1024)
def _spell_simple(dtype: DType) -> str:
    if dtype.type.__module__ == "ml_dtypes":
        return f"{dtype.str[0]}{dtype.type.__name__}"
    if dtype.type.__module__ != "numpy":
        raise TypeError(f"the dtype {dtype} is not numpy's own. Pass a view of its bytes")
    return dtype.str


def _spell(dtype: DType, depth: int) -> str | _Record:
    if dtype.names is None or is_numeric(dtype):
        return _spell_simple(dtype)
    if depth == _DEEPEST_RECORD:
        raise TypeError(f"records nest at most {_DEEPEST_RECORD} deep")
    fields = []
    for name, field, offset, title in _fields(dtype):
        if not isinstance(title, str | None):
            raise TypeError(f"the title of the field {name!r} must be a str")
        shape: tuple[int, ...] = ()
        while field.subdtype is not None:
            field, shape = field.base, shape + field.shape
        fields.append(_Field(name, title, offset, _spell(field, depth + 1), shape))
    # Not `isalignedstruct`, which a view of some fields inherits though it may then lie anywhere.
    return _Record(dtype.itemsize, dtype.alignment > 1, fields)


def parse_dtype(spelling: str) -> DType:
    """The inverse of `spell_dtype`. Raises `TypeError`, whatever is wrong with the text."""
    if not spelling.startswith("["):
        return _parse_simple(spelling)
    try:  # A record's names can be changed in place, so no two results may be one object.
        dtype = _parse(msgspec.json.decode(spelling, type=_Record))
    except (msgspec.DecodeError, OverflowError, RecursionError, ValueError) as error:
        raise TypeError(f"a record's dtype makes no sense: {error}") from None
    check_dtype(dtype)
    return dtype


@functools.lru_cache(maxsize=1024)
def _parse_simple(spelling: str) -> DType:
    check_dtype(dtype := _parse(spelling))
    return dtype


def _parse(spelling: str | _Record) -> DType:
    if isinstance(spelling, _Record):
        fields = spelling.fields
        layout: Any = {
            "names": [each.name for each in fields],
            "titles": [each.title for each in fields],
            "offsets": [each.offset for each in fields],
            "formats": [(_parse(x.dtype), x.shape) if x.shape else _parse(x.dtype) for x in fields],
            "itemsize": spelling.itemsize,
        }
        return cast(DType, np.dtype(layout, align=spelling.is_aligned))
    if _SIMPLE.fullmatch(spelling):
        return np.dtype(spelling)
    if match := _EXTENSION.fullmatch(spelling):
        dtype = _extension(match[2])
        return dtype if dtype.str[0] == match[1] else dtype.newbyteorder()
    raise TypeError(f"{spelling!r:.100} is no dtype")
