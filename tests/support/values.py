"""Random dtypes, arrays and nested values, and a comparison that shares no code with the codec."""

import dataclasses
import enum
import functools
import typing
from collections import Counter, OrderedDict, deque
from datetime import timedelta, timezone
from pathlib import Path, PurePosixPath, PureWindowsPath

import attrs
import numpy as np
from hypothesis import strategies as st

from nexus_trio import register_type


@register_type
class Colour(enum.IntEnum):
    RED = 1
    GREEN = 2


@register_type
class Access(enum.Flag):
    READ = 1
    WRITE = 2


@register_type
@dataclasses.dataclass
class Box:
    label: object
    contents: object = None


@register_type
@dataclasses.dataclass(frozen=True, slots=True)
class Sealed:
    contents: object


@register_type
@attrs.define
class Slotted:
    _hidden: object


@register_type
class Pair(typing.NamedTuple):
    first: object
    second: object

    def swapped(self):
        return Pair(self.second, self.first)


class Wrapped:
    def __init__(self, inside):
        self.inside = inside


register_type(Wrapped, lambda value: value.inside, Wrapped)

_SIMPLE = st.sampled_from(
    ["?", "i1", "u2", "i4", "u8", "f2", "f4", "f8", "c16", "S1", "S7", "U1", "U5", "V3"]
    + [f"{kind}8[{unit}]" for kind in "Mm" for unit in ("D", "ns", "25s")]
)
_simple_dtypes = st.builds(
    lambda name, order: np.dtype(name).newbyteorder(order), _SIMPLE, st.sampled_from("==>")
)
_SUBARRAYS = st.sampled_from([(), (), (), (3,), (2, 2), (0,)])


@st.composite
def _records(draw, inner):
    names = draw(st.lists(st.text("aé,:' x", min_size=1), min_size=1, max_size=4, unique=True))
    fields = [(name, draw(inner), draw(_SUBARRAYS)) for name in names]
    dtype = np.dtype([*fields, (("its title", "last"), "u1")], align=draw(st.booleans()))
    if draw(st.booleans()):  # Some fields in another order, and gaps in the place of the rest.
        dtype = dtype[draw(st.permutations([*names[1:], "last"]))]
    return dtype


dtypes = st.recursive(_simple_dtypes, _records, max_leaves=4)


def filled(dtype, shape, seed):
    """An array whose every field is random."""
    array, dice = np.zeros(shape, dtype), np.random.default_rng(seed)
    for leaf in leaves(array):
        if leaf.dtype.kind in "Ub":
            leaf[...] = dice.integers(2 if leaf.dtype.kind == "b" else 10**5, size=leaf.shape)
        elif leaf.size:
            leaf[...] = np.frombuffer(dice.bytes(leaf.nbytes), leaf.dtype).reshape(leaf.shape)
    return array


def leaves(array):
    names = array.dtype.names
    return [array] if names is None else [x for name in names for x in leaves(array[name])]


def same_elements(one, other):
    """To the bit, whatever their byte order, and whatever lies between their fields."""

    def bits(array):
        return [x.astype(x.dtype.newbyteorder("=")).tobytes() for x in leaves(array)]

    same_dtype = one.dtype.newbyteorder("=") == other.dtype.newbyteorder("=")
    return same_dtype and one.shape == other.shape and bits(one) == bits(other)


@st.composite
def arrays(draw, dtypes=dtypes):
    shape = draw(st.sampled_from([(), (0,), (1,), (7,), (3, 4), (2, 0, 2)]))
    array = filled(draw(dtypes), shape, draw(st.integers(0, 99)))
    return draw(st.sampled_from([array, array.T, array[::-2] if shape else array]))


_ZONES = st.none() | st.timezones() | st.just(timezone(timedelta(minutes=-90), "ship"))
_PATHS = st.builds(
    lambda kind, name: kind("folder", name),
    st.sampled_from([Path, PurePosixPath, PureWindowsPath]),
    st.sampled_from(["a b", "..", "é", "not text \udcff", "/root"]),
)
_keys = st.one_of(
    *(st.none(), st.booleans(), st.integers(), st.text(), st.binary(), st.uuids(), _PATHS),
    *(st.dates(), st.timedeltas(), st.fractions(), st.sampled_from(Colour)),
    st.builds(Sealed, st.integers()),
)
_atoms = st.one_of(
    *(_keys, st.floats(), st.complex_numbers(), st.decimals(), arrays()),
    *(st.datetimes(timezones=_ZONES), st.times(timezones=_ZONES)),
    st.sampled_from([Access(0), Access.READ, Access.READ | Access.WRITE]),
    arrays().filter(lambda array: array.size).map(lambda array: array.flat[0]),
)


def _containers(inner):
    items, mappings = st.lists(inner, max_size=4), st.dictionaries(_keys, inner, max_size=3)
    return st.one_of(
        *(items, items.map(tuple), items.map(deque), mappings, mappings.map(OrderedDict)),
        *(
            st.sets(_keys, max_size=3),
            st.frozensets(_keys, max_size=3),
            st.builds(Counter, st.text()),
        ),
        *(st.builds(kind, inner) for kind in (Sealed, Slotted, Wrapped)),
        *(st.builds(kind, inner, inner) for kind in (Box, Pair)),
    )


values = st.recursive(_atoms, _containers, max_leaves=12)


def is_same(one, other, by_byte_order=True):
    """The type, and all that can be seen of the value."""
    same = functools.partial(is_same, by_byte_order=by_byte_order)
    if type(one) is not type(other):
        return False
    if isinstance(one, np.ndarray | np.generic):
        alike = (one.dtype, one.dtype.alignment) == (other.dtype, other.dtype.alignment)
        return (alike or not by_byte_order) and same_elements(np.asarray(one), np.asarray(other))
    if isinstance(one, set | frozenset):
        return sorted(map(repr, one)) == sorted(map(repr, other))
    if isinstance(one, dict):
        return same(list(one.items()), list(other.items()))
    if isinstance(one, list | tuple | deque):
        return len(one) == len(other) and all(map(same, one, other))
    for name in ("label", "contents", "_hidden", "inside"):
        if hasattr(one, name) and not same(getattr(one, name), getattr(other, name)):
            return False
    return isinstance(one, Box | Sealed | Slotted | Wrapped) or repr(one) == repr(other)
