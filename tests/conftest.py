import functools
import gc
import importlib
import marshal
import os
import signal
import socket
import sys

import hypothesis
import pytest
from hypothesis.internal.conjecture import providers

from support import forking
from support.hosts import Hosts, why_unavailable
from support.operating import Operator
from support.processes import Processes
from support.quic_libraries import LIBRARIES, VARIABLE
from support.transports import TRANSPORTS, config_for, scan_for_plugins_once

pytest_plugins = ["support.gpu_fixtures"]

# Many containers set PYTHONDONTWRITEBYTECODE, and then each run would compile the tests again.
sys.dont_write_bytecode = False

# A shell's background job ignores Ctrl-C, and so would every process that the tests start.
signal.signal(signal.SIGINT, signal.default_int_handler)

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")
# Or it would parse our modules for constants, and its examples would depend on which are imported.
providers._get_local_constants = lambda: providers._local_constants


def pytest_collection_modifyitems(items):
    """Tests that mention PyTorch come first, where they fall to one worker. See support/lazy.py."""

    def mentions_torch(item):
        return "torch" in item.nodeid or b"torch" in marshal.dumps(item.function.__code__).lower()

    items.sort(key=mentions_torch, reverse=True)


def pytest_collection_finish():
    gc.freeze()  # Or each full collection would walk through all of PyTorch, for half a second.
    gc.set_threshold(10_000)


@pytest.fixture(autouse=True, scope="session")
def _keep_out_of_the_users_settings(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith("NEXUS_TRIO_") or name.endswith("_THREADS"):
                patch.delenv(name)
        patch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.mktemp("config")))
        patch.setenv("XDG_RUNTIME_DIR", str(tmp_path_factory.mktemp("runtime")))
        yield


@pytest.fixture(autouse=True, scope="session")
def _start_ranks_quickly():
    """There are thousands, in this process and in new ones. See sitecustomize.py too."""
    scan_for_plugins_once()
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
        patch.setenv("OPENBLAS_THREAD_TIMEOUT", "4")  # Or its threads spin as numpy is imported.
        yield
    while forking.servers:
        forking.servers.popitem()[1].close()


@pytest.fixture(params=TRANSPORTS)
def transport(request):
    return request.param


@pytest.fixture(params=LIBRARIES)
def quic_library(request, monkeypatch):
    monkeypatch.setenv(VARIABLE, request.param)
    return request.param


@pytest.fixture
def config(transport):
    return config_for(transport)


@pytest.fixture
def processes(tmp_path):
    processes = Processes(tmp_path)
    yield processes
    processes.close()


@pytest.fixture
def hosts(processes):
    if reason := why_unavailable():
        (pytest.fail if os.environ.get("REQUIRE_HOSTS") else pytest.skip)(reason)
    hosts = Hosts(processes)
    yield hosts
    hosts.close()


@pytest.fixture
def operator(processes, monkeypatch):
    return Operator(processes, monkeypatch)


@pytest.fixture
def free_address():
    """An address on which nothing listens, and that the kernel gives to nobody else."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{holder.getsockname()[1]}"


@pytest.fixture
def c_module():
    """Imports an optional C module, or skips the test unless the modules are required."""
    if "REQUIRE_C_MODULE" in os.environ:
        return importlib.import_module
    return functools.partial(pytest.importorskip, reason="it needs a compiler")
