"""The search for a datagram size, and what the adapter assumes about aioquic's insides."""

import ast
import inspect
from pathlib import Path

import pytest
from aioquic.quic.connection import QuicConnection
from aioquic.quic.recovery import QuicPacketRecovery
from hypothesis import given
from hypothesis import strategies as st

from nexus_transports.quic import _aioquic
from nexus_transports.quic._sizing import LARGEST, SMALLEST, Sizer

sizes = st.integers(SMALLEST, LARGEST)


def settle(sizer, mtu, now):
    for _ in range(50):
        if (size := sizer.next_probe(now)) is None:
            return sizer.size
        (sizer.probe_arrived if size <= mtu else sizer.probe_lost)(size)
    pytest.fail("the search does not end")


@given(sizes, st.lists(sizes, min_size=1, max_size=4))
def test_the_size_follows_a_path_that_changes(ceiling, mtus):
    sizer = Sizer(lambda: ceiling)
    for minute, mtu in enumerate(mtus):
        if sizer.size > mtu:
            sizer.datagram_lost(sizer.size)
        best = min(ceiling, mtu)
        assert best - 16 <= settle(sizer, mtu, 60 * minute) <= best


def test_two_lost_probes_leave_the_size_alone():
    sizer = Sizer(lambda: 9000)
    settle(sizer, 9000, 0)
    for _ in range(3):
        sizer.datagram_lost(9000)
        for outcome in (sizer.probe_lost, sizer.probe_lost, sizer.probe_arrived):
            outcome(sizer.next_probe(0))
            assert sizer.size == 9000


def private_names(path):
    """The private attributes that a module reads, writes or defines as methods."""
    nodes = list(ast.walk(ast.parse(Path(path).read_text())))
    names = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    names |= {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    return {name for name in names if name.startswith("_") and not name.endswith("__")}


def test_aioquic_still_has_the_private_names_that_the_adapter_uses_and_none_of_its_own():
    own = """
        _secrets _probe _ping_due _next_key_at _stream_allowance _write_probe _write_bare_ping
        _start_packet _on_bare_ping_delivery _judge_probe
    """
    sources = Path(inspect.getfile(QuicConnection)).parent.rglob("*.py")
    theirs = set().union(*map(private_names, sources))
    assert private_names(_aioquic.__file__) - theirs == set(own.split())


def test_the_methods_that_the_adapter_overrides_take_what_they_did():
    def parameters(function):
        return list(inspect.signature(function).parameters)

    overridden = set(vars(_aioquic.Machine)) & set(vars(QuicConnection))
    overridden = {name for name in overridden if not name.startswith("__")}
    assert overridden == {
        "receive_datagram",
        "_handle_stream_frame",
        "_update_traffic_key",
        "_write_connection_limits",
        "_write_stream_frame",
        "_write_stream_limits",
    }
    for name in overridden:
        assert parameters(vars(_aioquic.Machine)[name]) == parameters(vars(QuicConnection)[name])
    for name in ("on_ack_received", "_on_packets_lost"):
        ours, theirs = (vars(each)[name] for each in (_aioquic._Recovery, QuicPacketRecovery))
        assert set(parameters(ours)) - {"rest"} <= set(parameters(theirs))


def test_one_module_imports_aioquic_when_it_runs():
    importers = {
        path.name
        for path in Path(_aioquic.__file__).parent.glob("*.py")
        for node in ast.parse(path.read_text()).body
        if isinstance(node, ast.Import | ast.ImportFrom) and " aioquic" in ast.unparse(node)
    }
    assert importers == {"_aioquic.py"}
