"""The built-in transports pass the tests that plugins inherit."""

import pytest

from nexus_trio.testing import TransportTests
from support.forked_peers import forked_peers  # noqa: F401


class TestBuiltIn(TransportTests):
    @pytest.fixture(params=["shm", "tcp"])
    def transport(self, request):
        return request.param


class TestQuic(TransportTests):
    @pytest.fixture
    def transport(self, quic_library):
        return "quic"
