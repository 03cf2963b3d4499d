"""Any dtype and any plain data arrives whole, and a class only where it is registered."""

# ruff: noqa: F821 (The scripts see the prelude of processes.py.)

import dataclasses
import functools
import random
from contextlib import suppress
from datetime import datetime, tzinfo

import attrs
import ml_dtypes
import numpy as np
import pytest
import trio
from hypothesis import given, settings
from hypothesis import strategies as st

from nexus_trio import NexusError, register_type, run_local
from nexus_trio._arrays import registry
from nexus_trio._arrays.dtypes import dtype_name, parse_dtype, spell_dtype
from nexus_trio._arrays.values import pack
from nexus_trio._engine.messages.mishap import Mishap, decode_mishap
from nexus_trio.lowlevel import decode_value, encode_value
from support import MiB
from support.damage import damage, variants
from support.docs_code import write_files
from support.processes import finish
from support.transports import config_for
from support.values import Box, Colour, Wrapped, dtypes, filled, is_same, same_elements, values


def through_the_wire(value):
    return decode_value(encode_value(value))


@pytest.fixture(autouse=True)
def _forget_new_types(monkeypatch):
    monkeypatch.setattr(registry, "_latest", dict(registry._latest))


@settings(max_examples=300)
@given(values)
def test_random_nested_values_arrive_whole(value):
    assert is_same(through_the_wire(value), value)


@settings(max_examples=150)
@given(values, st.integers())
def test_damaged_values_give_a_value_or_a_clean_error(value, seed):
    sound, dice = encode_value(value).tobytes(), random.Random(seed)
    assert is_same(decode_value(np.frombuffer(sound, np.uint8)), value)
    for _ in range(30):
        with suppress(NexusError):
            decode_value(np.frombuffer(damage(sound, dice), np.uint8))


@settings(max_examples=30)
@given(dtypes)
def test_a_damaged_dtype_is_refused_or_holds_no_objects(dtype):
    spelling = spell_dtype(dtype)
    assert parse_dtype(spelling) == dtype
    for damaged in variants(spelling.encode(), 100):
        with suppress(TypeError):
            assert not parse_dtype(damaged.decode(errors="replace")).hasobject


@pytest.mark.parametrize(
    "spelling",
    ["|O8", "O", "<T16", "<M8[0s]", "|V0", "<finfo", '[8,false,[["a",null,0,"|O8",[]]]]'],
)
def test_a_peer_cannot_name_a_dtype_with_pointers(spelling):
    with pytest.raises(TypeError):
        parse_dtype(spelling)


def test_a_damaged_mishap_gives_an_error_either_way():
    sound, kinds = Mishap.of(KeyError(Box(1), object(), "text")).encode(), set()
    for damaged in variants(sound):
        with suppress(ValueError):  # It breaks the link, as any bad frame does.
            kinds.add(decode_mishap(damaged).as_error("call", "rank 1", 1).kind)
    assert kinds == {"raised"}


@settings(max_examples=100)
@given(dtypes, dtypes)
def test_dtypes_have_one_name_only_if_they_differ_in_byte_order_at_most(one, other):
    same = one.newbyteorder("=") == other.newbyteorder("=")
    assert (dtype_name(one) == dtype_name(other)) == same
    assert dtype_name(one) == dtype_name(one.newbyteorder())


@settings(max_examples=25)
@given(dtypes, st.sampled_from([0, 5, MiB + 1]), st.booleans(), st.booleans())
def test_any_dtype_is_received_into_any_strides(dtype, nbytes, strided_out, strided_in):
    length = -(-nbytes // dtype.itemsize)
    sent = filled(dtype, 2 * length, 0)[:: 1 + strided_out][:length]

    async def main(comm):
        if comm.rank:
            return [await comm.send([sent, sent], 0) for _ in range(2)]
        buffers = [filled(dtype, 2 * length, 1)[:: 1 + strided_in][:length] for _ in range(2)]
        await comm.recv_into(buffers, 1)
        return [*buffers, *await comm.recv(1)]

    got = trio.run(functools.partial(run_local, 2, main, config=config_for("tcp")))[0]
    assert all(same_elements(each, sent) for each in got)


@pytest.mark.parametrize("dtype", [[("id", "i4"), ("image", "u1", (1100, 1000))], "U300000"])
async def test_one_element_may_be_larger_than_a_frame(dtype):
    sent = filled(np.dtype(dtype), 4, 0)

    async def main(comm):
        buffer = np.zeros_like(sent)[::2]
        return await comm.sendrecv(sent[::2], 1 - comm.rank, 1 - comm.rank, out=buffer)

    assert all(same_elements(each, sent[::2]) for each in await run_local(2, main))


@pytest.mark.parametrize("length", [3, 100_000])
async def test_a_view_of_some_fields_neither_sends_nor_overwrites_the_others(length):
    async def main(comm):
        table = np.full(length, 65 + comm.rank, [("x", "u4"), ("secret", "u1"), ("z", "u4")])
        table["secret"] = 200 + comm.rank
        view = table[["x", "z"]]
        assert 200 + comm.rank not in encode_value(view)[: view.nbytes]
        for _ in range(4):  # A call that is repeated may take another path.
            await (comm.recv_into(view, 0) if comm.rank else comm.send(view, 1))
        return set(table.tolist())

    assert await run_local(2, main) == [{(65, 200, 65)}, {(65, 201, 65)}]


def test_renaming_the_fields_of_one_array_changes_no_later_message():
    array = np.zeros(1, [("a", "i4")])
    through_the_wire(array).dtype.names = ("b",)
    assert through_the_wire(array).dtype.names == ("a",)
    array.dtype.names = ("c",)
    assert through_the_wire(array).dtype.names == ("c",)


def test_the_dtypes_of_ml_dtypes_travel_also_in_records():
    array = np.ones(3, [("a", ml_dtypes.float8_e4m3fn), ("b", ml_dtypes.bfloat16)])
    assert is_same(through_the_wire([array, array["a"]]), [array, array["a"]])


@pytest.mark.parametrize(
    ("value", "advice"),
    [
        (np.array([None]), r"tolist\(\)"),
        (np.array(["a"], np.dtypes.StringDType()), "astype"),
        (np.zeros(1, [("a", "O")]), "pointers"),
        (np.zeros(1, []), "no bytes"),
        (object(), r"register_type\(object, encode, decode\)"),
        ({object(): 1}, "register_type"),
        (dataclasses.make_dataclass("Point", ["x"])(1), r"register_type\(Point\)"),
        (type("Crate", (Box,), {})(1), r"register_type\(Crate\)"),
        (type("Stamp", (datetime,), {})(2000, 1, 1), r"register_type\(Stamp, encode"),
        (datetime(2000, 1, 1, tzinfo=tzinfo()), r"register_type\(tzinfo"),
    ],
)
def test_a_refusal_says_what_to_do(value, advice):
    with pytest.raises(TypeError, match=advice):
        encode_value([value])


# Registered types


def test_arrays_inside_registered_types_are_not_copied():
    array = np.arange(100_000)
    for value in (Box(array), Wrapped({"in": array})):
        assert np.shares_memory(np.frombuffer(next(pack(value).pieces()), np.uint8), array)
    encoded = encode_value(Box(array))
    assert np.shares_memory(decode_value(encoded).label, encoded)


def test_no_constructor_runs_again_and_no_cache_travels():
    @register_type
    @dataclasses.dataclass
    class Scaled:
        x: int
        factor: dataclasses.InitVar[int]

        def __post_init__(self, factor):
            self.x *= factor
            self.extra = -self.x

        @functools.cached_property
        def handle(self):
            return object()

    @register_type
    @attrs.frozen(cache_hash=True)
    class Doubled:
        x: str = attrs.field(converter=lambda x: 2 * x)

    scaled, doubled = Scaled(2, 3), Doubled("a")
    assert scaled.handle and hash(doubled)
    assert vars(through_the_wire(scaled)) == {"x": 6, "extra": -6}
    assert through_the_wire({doubled: 1})[doubled] == 1


def test_a_registered_subclass_of_an_array_or_a_dict_arrives_as_itself():
    class Table(dict):
        pass

    class Metres(np.ndarray):
        pass

    register_type(Table, dict, Table)
    register_type(Metres, np.asarray, lambda array: array.view(Metres))
    table = through_the_wire(Table(a=np.ones(2).view(Metres), b=list(range(200))))
    assert (type(table), type(table["a"]), table["a"].tolist()) == (Table, Metres, [1, 1])


async def test_a_receiver_builds_only_what_it_has_registered_and_then_goes_on():
    async def main(comm):
        for value in (Box(1), Colour.RED):
            await comm.send(value, 0)
        del registry._latest["support.values:Box"]
        with pytest.raises(NexusError, match=r"register_type\(Box\) here too.*The message is dr"):
            await comm.recv(0)
        assert await comm.recv(0) is Colour.RED

    await run_local(1, main)


def test_a_class_with_other_fields_or_a_failing_decode_is_refused():
    def define(*fields):
        return register_type(dataclasses.make_dataclass("Point", fields), name="point")

    encoded = encode_value(define("x", "y")(1, 2))
    define("x", "z")
    with pytest.raises(NexusError, match=r"fields \['x', 'y'\], and the class here has \['x', 'z"):
        decode_value(encoded)
    broken = register_type(type("Broken", (), {}), lambda _: 0, lambda zero: 1 / zero)
    with pytest.raises(NexusError, match="Broken cannot be built: ZeroDivisionError"):
        through_the_wire(broken())


def test_a_class_of_the_script_matches_that_of_its_module_and_no_other_does():
    def define(module):
        return register_type(
            dataclasses.make_dataclass("Job", [], namespace={"__module__": module})
        )

    encoded = {module: encode_value(define(module)()) for module in ("__main__", "other")}
    del registry._latest["__main__:Job"], registry._latest["other:Job"]
    imported = define("script")
    assert type(decode_value(encoded["__main__"])) is imported
    with pytest.raises(NexusError, match="not registered"):
        decode_value(encoded["other"])


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ((Box(1),), "takes a class"),
        ((list, list, list), "plain data already"),
        ((Wrapped,), "encode, decode"),
        ((Wrapped, repr), "both functions"),
        ((dataclasses.make_dataclass("Both", [], bases=(dict,)),), "not simply a dataclass"),
    ],
)
def test_register_type_refuses(arguments, text):
    with pytest.raises(TypeError, match=text):
        register_type(*arguments)


def test_the_recipes_in_the_docs_work(processes):
    async def main():
        import pandas as pd
        import pyarrow as pa
        from scipy import sparse
        from your_types import Cell, Phase

        async def rank(comm):
            frame = pd.DataFrame({"key": range(4), "text": list("abcd"), "rank": comm.rank})
            frame["when"] = pd.date_range("2024-01-01", periods=4, tz="Asia/Tokyo")
            parts = [frame[frame["key"] % 2 == rank] for rank in range(2)]
            mine = pd.concat(await all_to_all_values(comm, parts))
            pd.testing.assert_frame_equal(mine[mine["rank"] == comm.rank], parts[comm.rank])
            assert mine["rank"].tolist() == [0, 0, 1, 1]

            matrix = sparse.random_array((9, 7), density=0.3, format="csc", rng=0)
            sent = [matrix, pa.table({"a": [1, None]}), Cell(Phase.LIQUID, np.ones(2)), frame]
            got = await broadcast_value(comm, sent)
            assert type(got[0]) is sparse.csc_array and (got[0] != matrix).nnz == 0
            assert got[1] == sent[1] and got[2].phase is Phase.LIQUID
            got[3].loc[0, "key"] = 9
            empty = frame.astype({"text": "category"})[:0]
            assert list((await broadcast_value(comm, empty))["text"].cat.categories) == list("abcd")

        await run_local(2, rank)

    write_files("data.md", processes.folder)
    result = finish(processes.start(processes.script(main)))
    assert result.returncode == 0, result.stderr
