"""The built-in transports pass the tests that plugins inherit."""

import pytest

from nexus_trio.testing import TransportTests


class TestBuiltIn(TransportTests):
    @pytest.fixture(params=["shm", "tcp"])
    def transport(self, request):
        return request.param


class TestQuic(TransportTests):
    @pytest.fixture
    def transport(self, quic_library):
        return "quic"
