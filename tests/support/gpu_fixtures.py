"""Each test that takes `gpu` runs on the stand-in, and on a real GPU with each library."""

import fcntl
import functools
import os
import subprocess
import sys

import pytest

from nexus_transports.cuda_ipc._driver import why_unavailable
from support import ROOT
from support.processes import PYTHONPATH

STAND_IN = {
    "TEST_GPU": "stand-in",
    "PYTHONPATH": f"{PYTHONPATH}:{ROOT / 'tests/support/stand_in'}",
}


@functools.cache
def why_not(library):
    if reason := why_unavailable():
        return reason
    code = "from support import gpus; gpus.open_gpu().put(0)"
    env = os.environ | {"TEST_GPU": library, "PYTHONPATH": PYTHONPATH}
    result = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)
    return result.returncode and f"{library} has no GPU: {result.stderr.splitlines()[-1]}"


@pytest.fixture
def stand_in():
    """The environment of a process on the stand-in."""
    return STAND_IN


@pytest.fixture(params=["stand-in", "torch", "cupy"])
def gpu(request):
    """The environment of a process in which `gpus.open_gpu` works."""
    if request.param == "stand-in":
        yield STAND_IN
        return
    if reason := why_not(request.param):
        if os.environ.get("REQUIRE_GPU") and why_not("torch") and why_not("cupy"):
            pytest.fail(reason)
        pytest.skip(reason)
    with open(__file__) as turn:  # One test at a time, since one of them watches the free memory.
        fcntl.flock(turn, fcntl.LOCK_EX)
        yield {"TEST_GPU": request.param}
