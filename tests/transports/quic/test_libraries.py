"""Which library the transport runs on, and ranks that run on different ones."""

import importlib.metadata
import sys
import tomllib

import numpy as np
import pytest

from nexus_collectives import all_reduce
from nexus_transports.quic import QuicTransport, _libraries, connect, listen
from nexus_trio import Config, ConfigError, open_world
from support import ROOT, until
from support.quic_libraries import MIXED, VARIABLE, client, needs_qh3, server

from .udp_relay import HOST


@pytest.fixture(autouse=True)
def _look_again():
    _libraries.obstacle.cache_clear()
    yield
    _libraries.obstacle.cache_clear()


@needs_qh3
def test_qh3_is_used_where_it_is_installed_unless_the_variable_says_otherwise(monkeypatch):
    assert QuicTransport(Config())._library == "qh3"
    monkeypatch.setenv(VARIABLE, "aioquic")
    assert QuicTransport(Config())._library == "aioquic"


@pytest.mark.parametrize("trouble", ["not installed", pytest.param("not 2.1.2", marks=needs_qh3)])
def test_aioquic_stands_in_for_a_qh3_that_cannot_be_used(monkeypatch, trouble):
    if trouble == "not installed":
        monkeypatch.setitem(sys.modules, "qh3", None)
    else:
        monkeypatch.setattr(importlib.metadata, "version", lambda name: "2.1.2")
    assert QuicTransport(Config())._library == "aioquic"
    monkeypatch.setenv(VARIABLE, "qh3")
    with pytest.raises(ConfigError, match=rf"{trouble}: install nexus-trio\[fast-quic\]"):
        QuicTransport(Config())


def test_an_unknown_library_is_a_config_error(monkeypatch):
    monkeypatch.setenv(VARIABLE, "os")
    with pytest.raises(ConfigError, match="expected aioquic or qh3"):
        QuicTransport(Config())


async def test_a_configuration_of_neither_library_is_a_type_error():
    with pytest.raises(TypeError, match="QuicConfiguration"):
        async with connect(HOST, 1, {}):
            pass


def test_the_extras_ask_for_the_qh3_that_the_adapter_takes():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    for extra in ("fast-quic", "test", "bench"):
        assert f"qh3=={_libraries.QH3_VERSION}" in extras[extra]


@pytest.mark.parametrize("libraries", MIXED)
async def test_the_libraries_agree_on_the_binding_and_reach_the_largest_datagram(libraries):
    async with (
        listen(HOST, 0, server(libraries[1])) as listener,
        connect(*listener.socket.getsockname(), client(libraries[0])) as near,
        await listener.accept() as far,
    ):
        assert near.channel_binding == far.channel_binding
        for end in (near, far):
            stream = await end.open_stream()
            await stream.send_all(bytes(50_000))  # The congestion window must hold a probe.
        await until(lambda: near.datagram_size == far.datagram_size == 16_383)


@needs_qh3
def test_ranks_with_qh3_and_ranks_without_it_form_one_world(processes):
    async def main():
        import os

        absent = os.environ["NEXUS_TRIO_RANK"] == "1"  # It dials one rank, and accepts the other.
        if absent:
            sys.modules["qh3"] = None
        async with open_world(Config(transports="quic")) as comm:
            assert (await all_reduce(comm, np.arange(200_000)) == 3 * np.arange(200_000)).all()
        assert ("aioquic" in sys.modules, "qh3.quic" in sys.modules) == (absent, not absent)

    processes.check(3, main, fresh=True)
