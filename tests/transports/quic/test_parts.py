"""The search for a datagram size on qh3, and what the adapter assumes of each library."""

import ast
import importlib
import inspect
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nexus_transports import quic
from nexus_transports.quic._qh3_sizing import Sizer
from nexus_transports.quic._udp import LARGEST, SMALLEST
from support.quic_libraries import LIBRARIES, client, machine

FOLDER = Path(quic.__file__).parent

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


OWN_NAMES = {
    "_machine.py": """
        _secrets _ping_due _key_since _stream_allowance _write_bare_ping _can_ping _start_packet
        _start_own_packet _on_bare_ping_delivery _limit_round_trip _configuration_class _imposed
        _one_rtt _data_event _reset_event _certify _read_header _make_recovery _write_datagrams
    """,
    "_aioquic*.py": "_announce_window _ceiling",
    "_qh3*.py": """
        _application_space _adopt _write_windows _refuse_compressed_certificate _acknowledged
        _end_due _end_arrived _buffer_stop _runs _split _offsets _overhead _sender _credit
        _credit_at _backlogged _write_runs _write_run _read_run _decrypt _take_run _packet_number
        _sizer _size_probe _write_probe _judge_probe _note_loss _ceiling _too_large _doubted _losses
        _rest_until _search_from
    """,
}
OVERRIDDEN = {
    "both": "on_ack_received _handle_stream_frame _update_traffic_key",
    "aioquic": "_write_connection_limits _write_stream_frame _write_stream_limits",
    "qh3": """
        _detect_loss _on_packets_lost _on_packets_rescheduled _queue_probe_data _initialize
        _get_or_create_stream _handle_crypto_frame _handle_stream_data_blocked_frame
        _write_application _serialize_transport_parameters
    """,
}


@pytest.mark.parametrize("library", LIBRARIES)
def test_a_library_still_has_the_private_names_that_the_adapter_uses_and_none_of_its_own(library):
    def names(folder, *patterns):
        return {n for each in patterns for path in folder.glob(each) for n in private_names(path)}

    patterns = ["_machine.py", f"_{library}*.py"]
    theirs = names(Path(importlib.import_module(library).__file__).parent, "quic/*.py", "tls.py")
    own = {name for each in patterns for name in OWN_NAMES.get(each, "").split()}
    assert names(FOLDER, *patterns) - theirs == own


@pytest.mark.parametrize("library", LIBRARIES)
def test_the_methods_that_the_adapter_overrides_take_what_they_did(library):
    def parameters(function):
        return list(inspect.signature(function).parameters)

    ours = machine(library)(client(library), 1)
    overridden = set()
    for instance in (ours, ours._loss):
        kinds = type(instance).__mro__
        theirs = next(kind for kind in kinds if kind.__module__.startswith(library))
        for kind in kinds[: kinds.index(theirs)]:
            for name in set(vars(kind)) & set(vars(theirs)):
                if not name.startswith("__") and callable(method := vars(kind)[name]):
                    overridden.add(name)
                    given, taken = parameters(method), parameters(vars(theirs)[name])
                    if given[-1] in ("arguments", "rest"):
                        assert set(given[:-1]) <= set(taken), name
                    else:
                        assert given == taken, name
    assert overridden == {*OVERRIDDEN["both"].split(), *OVERRIDDEN[library].split()}


def test_only_a_librarys_own_modules_import_it_when_they_run():
    for library in ("aioquic", "qh3"):
        importers = {
            path
            for path in FOLDER.glob("*.py")
            for node in ast.parse(path.read_text()).body
            if isinstance(node, ast.Import | ast.ImportFrom) and f" {library}" in ast.unparse(node)
        }
        assert importers and importers <= set(FOLDER.glob(f"_{library}*.py"))
