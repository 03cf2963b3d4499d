"""A value arrives as what it was, or is refused."""

import array
import enum
import sys
import time
import typing
from collections import ChainMap, Counter, OrderedDict, defaultdict, deque, namedtuple

import numpy as np
import pytest

import nexus_collectives as nc
from nexus_trio import NexusError, call, run_local, serve
from nexus_trio._arrays import containers
from nexus_trio.lowlevel import decode_value, encode_value

Point = namedtuple("Point", "x y")


class Span(typing.NamedTuple):
    """It has a docstring, types and a default, and still no behaviour."""

    start: int
    stop: int = 0


class Vector(typing.NamedTuple):
    x: float

    def norm(self):
        return abs(self.x)


class Length(np.ndarray):
    unit = "km"


def reordered():
    value = OrderedDict(a=1, b=2)
    value.move_to_end("a")
    return value


CARRIED = [
    Counter("abca"),
    reordered(),
    defaultdict(list, a=[1]),
    defaultdict(None, a=1),
    deque([1, "b"], maxlen=5),
    {1, (2, 3)},
    frozenset("a"),
    range(1, 2**70, 3),
    ChainMap({"a": 1}, Counter("a")),
    Point(1, [2]),
    Span(3),
    bytearray(b"abc"),
    np.str_("text"),
    np.bytes_(b"bytes"),
    {Point(0, 1): {frozenset([1]): deque([Counter(a=Span(1))])}},
]

REFUSED = [
    (np.ones(1).view(Length), "numpy.asarray"),
    (np.ma.masked_array([1.0], [True]), "x.filled"),
    (np.ones(1).view(np.recarray), "numpy.asarray"),
    (type("Kilometres", (array.array,), {})("d", [1]), "numpy.asarray"),
    (type("Kilometres", (float,), {})(1), r"float\(x\)"),
    (type("Kilometres", (np.float32,), {})(1), r"x.item\(\)"),
    (enum.IntEnum("Colour", "red").red, "x.value"),
]
REFUSED_IN_MESSAGES = [
    (enum.StrEnum("Axis", "row").row, "x.value"),
    (Vector(1.0), r"tuple\(x\)"),
    (time.gmtime(0), r"tuple\(x\)"),
    (defaultdict(lambda: 1), r"dict\(x\)"),
    *(
        (type("Mine", (base,), {})(), rf"{how.__name__}\(x\)")
        for base, how in [
            *((each, each) for each in (str, bytes, bytearray, list, tuple, dict, set)),
            (Counter, dict),
            (deque, list),
        ]
    ),
]


def through_the_wire(value):
    return decode_value(encode_value(value))


@pytest.mark.parametrize("value", CARRIED, ids=lambda value: type(value).__name__)
async def test_the_standard_containers_arrive_as_themselves_by_every_way(value):
    async def echo(argument):
        return argument

    async def main(comm):
        async with serve(comm, {"echo": echo}):
            return [
                await comm.sendrecv(value, 0, 0),
                await nc.broadcast_value(comm, value),
                *await nc.all_gather_values(comm, value),
                await call(comm, 0, "echo", value),
            ]

    for got in (await run_local(1, main))[0]:
        assert (type(got), got) == (type(value), value)
        assert isinstance(value, set) or repr(got) == repr(value)


def test_arrays_travel_inside_any_container():
    got = through_the_wire(deque([Point(np.arange(3), Counter(a=np.ones(2)))]))
    assert (got[0].x.tolist(), got[0].y["a"].tolist()) == ([0, 1, 2], [1, 1])


def test_a_named_tuple_keeps_its_fields_where_its_class_is_unknown():
    encoded = encode_value(Point(1, 2)).tobytes().replace(b"Point", b"Other")
    first, second = (decode_value(np.frombuffer(encoded, np.uint8)) for _ in range(2))
    assert repr(first) == "Other(x=1, y=2)"
    assert type(first) is type(second)


def test_a_peer_cannot_have_a_class_with_methods_built(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(containers, "_is_plain_named_tuple", lambda kind: True)
        encoded = encode_value(Vector(1.0))
    assert not hasattr(decode_value(encoded), "norm")


@pytest.mark.parametrize(
    "wrap", [lambda x: deque([x]), lambda x: Point(x, 0), lambda x: Counter(a=x)]
)
def test_every_container_counts_towards_the_limit_on_nesting(wrap, monkeypatch):
    value = 0
    for _ in range(100):
        value = wrap(value)
    assert type(through_the_wire(value)) is type(value)
    with pytest.raises(ValueError, match="nests"):
        encode_value(wrap(value))
    with monkeypatch.context() as patch:
        patch.setattr("nexus_trio._arrays.values.MAX_NESTING", 101)
        encoded = encode_value(wrap(value))
    with pytest.raises(NexusError, match="nests"):
        decode_value(encoded)


def test_damaged_containers_give_a_clean_error():
    encoded, dice, refused = encode_value(CARRIED), np.random.default_rng(0), 0
    for place in [*range(len(encoded) - 8)] * 4:
        damaged = encoded.copy()
        damaged[place] = dice.integers(256)
        try:
            decode_value(damaged)
        except NexusError:
            refused += 1
    assert refused > len(encoded)


@pytest.mark.parametrize(("value", "advice"), REFUSED + REFUSED_IN_MESSAGES)
def test_a_subclass_is_refused_in_a_message_with_the_way_to_convert_it(value, advice):
    for message in (value, [{"inside": value}]):
        with pytest.raises(TypeError, match=advice):
            encode_value(message)


async def test_a_subclass_is_refused_by_every_collective_and_as_a_buffer():
    async def main(comm):
        for value, advice in REFUSED:
            for collective in (nc.all_reduce, nc.reduce, nc.scan, nc.all_gather, nc.gather):
                with pytest.raises(TypeError, match=advice):
                    await collective(comm, value)
        length = np.ones((1, 1)).view(Length)
        for attempt in [
            lambda: nc.all_reduce(comm, np.ones((1, 1)), out=length),
            lambda: nc.all_reduce_many(comm, [length]),
            lambda: nc.broadcast(comm, length),
            lambda: nc.all_to_all(comm, length),
            lambda: comm.recv_into(length, 0),
        ]:
            with pytest.raises(TypeError, match="Length is of a subclass"):
                await attempt()

    await run_local(1, main)


async def test_a_memory_map_is_welcome(tmp_path):
    async def main(comm):
        x = np.memmap(tmp_path / str(comm.rank), "f4", "w+", shape=3)
        x[:] = 1
        await nc.all_reduce(comm, x)
        return (await comm.sendrecv(x, 1 - comm.rank, 1 - comm.rank)).tolist()

    assert await run_local(2, main) == [[2, 2, 2]] * 2


def test_pytorchs_parameters_sizes_and_state_dicts_travel_and_other_subclasses_do_not(monkeypatch):
    import torch

    model = torch.nn.BatchNorm1d(2)
    weight, size, state = through_the_wire([model.weight, model.weight.shape, model.state_dict()])
    assert torch.equal(weight, model.weight)
    assert size.numel() == 2
    assert state._metadata == model.state_dict()._metadata
    with pytest.raises(TypeError, match="as_subclass"):
        encode_value(torch.ones(1).as_subclass(type("Image", (torch.Tensor,), {})))

    encoded = encode_value(size)
    monkeypatch.setitem(sys.modules, "torch", None)
    assert repr(decode_value(encoded)) == "(2,)"
