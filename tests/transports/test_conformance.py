"""The built-in transports pass the tests that plugins inherit."""

import pytest

from nexus_trio.testing import TransportTests


class TestBuiltIn(TransportTests):
    @pytest.fixture(params=["shm", "tcp", "quic"])
    def transport(self, request):
        return request.param
