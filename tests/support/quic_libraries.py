"""Runs a test of QUIC on each library, or on one at each end."""

import importlib.util
import os

import pytest

from nexus_transports.quic._libraries import machine_on

VARIABLE = "NEXUS_TRIO_QUIC_LIBRARY"

needs_qh3 = pytest.mark.skipif(not importlib.util.find_spec("qh3"), reason="it needs qh3")
LIBRARIES = ["aioquic", pytest.param("qh3", marks=needs_qh3)]
MIXED = [
    pytest.param(pair, marks=needs_qh3, id=" dials ".join(pair))
    for pair in [("aioquic", "qh3"), ("qh3", "aioquic")]
]
PAIRS = [
    pytest.param(("aioquic", "aioquic"), id="aioquic"),
    pytest.param(("qh3", "qh3"), marks=needs_qh3, id="qh3"),
    *MIXED,
]


def machine(library=None):
    """By default on the library that the `quic_library` fixture has chosen."""
    return machine_on(library or os.environ[VARIABLE])


def server(library=None, **settings):
    return machine(library).anonymous_configuration(is_client=False, **settings)


def client(library=None, **settings):
    return machine(library).anonymous_configuration(is_client=True, **settings)
