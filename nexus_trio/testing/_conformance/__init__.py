"""`TransportTests`: what the core relies on in a transport, as tests that a plugin inherits."""

from collections.abc import Iterator
from contextlib import closing

import pytest

from .links import LinkTests
from .listeners import ListenerTests
from .streams import StreamTests
from .subject import Subject
from .traits import TraitTests
from .worlds import WorldTests


class TransportTests(StreamTests, LinkTests, ListenerTests, TraitTests, WorldTests):
    """Inherit this, and give a fixture `transport`: the class, or its entry point's name. ::

        class TestUnix(TransportTests):
            @pytest.fixture
            def transport(self):
                return UnixTransport

    Each test runs its own event loop, so no other pytest plugin is needed. Some start a second
    process, which must be able to find the class: define it at the top level of any module.

    Attributes:
        in_process: The transport only connects ranks of one process. Tests that need a second
            process are skipped.
        time_limit: The seconds that each test may take.
    """

    in_process = False
    time_limit = 60.0

    @pytest.fixture(name="subject")
    def _subject(self, transport: str | type) -> Iterator[Subject]:
        with closing(Subject(transport, self.in_process, self.time_limit)) as subject:
            yield subject
