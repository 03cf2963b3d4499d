"""A fixture for modules that run `TransportTests`, which starts a process for several of them."""

import subprocess

import pytest

from support import forking


@pytest.fixture(autouse=True)
def forked_peers(monkeypatch, processes):
    """`processes` is here to collect a peer's own child. The example's tests start real peers."""
    monkeypatch.setattr(subprocess, "Popen", forking.Popen)
    monkeypatch.setenv("PYTHONPATH", forking.PYTHONPATH)
