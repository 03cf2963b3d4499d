"""The fabric transport passes the tests that plugins inherit, on each of two back ends."""

import pytest

from nexus_transports.fabric import EmulatedFabric, FabricTransport
from nexus_trio.testing import TransportTests
from support.forked_peers import forked_peers  # noqa: F401


class TestEmulated(TransportTests):
    in_process = True

    @pytest.fixture
    def transport(self):
        return FabricTransport.using(EmulatedFabric(), "emu0")


class TestBetweenProcesses(TransportTests):
    @pytest.fixture
    def transport(self, monkeypatch):
        monkeypatch.setenv("NEXUS_TRIO_FABRIC_BACKEND", "support.socket_fabric:fabric")
        monkeypatch.setenv("NEXUS_TRIO_FABRIC_DEVICE", "unix")
        return "fabric"
