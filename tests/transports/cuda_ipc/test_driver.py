"""The thin driver module, through the real cuda-bindings."""

import inspect
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from nexus_collectives import all_reduce
from nexus_transports.cuda_ipc import _driver
from nexus_trio import open_world
from support.processes import finish


@pytest.fixture
def printing_driver(tmp_path):
    """The environment of a process whose libcuda is the one beside this file."""
    if not shutil.which("cc"):
        pytest.skip("there is no C compiler")
    source, name = Path(__file__).with_name("libcuda.c"), "libcuda.so.1"
    command = ["cc", "-shared", "-fPIC", f"-Wl,-soname,{name}", "-o", tmp_path / name, source]
    subprocess.run(command, check=True)
    return {"LD_LIBRARY_PATH": str(tmp_path)}


def test_each_function_reaches_the_driver_with_the_documented_arguments(processes, printing_driver):
    def main():
        import pytest

        from nexus_transports.cuda_ipc import _driver as driver

        assert driver.why_unavailable() is None
        with driver.using(1):
            ours = driver.allocate(4096)
            theirs = driver.open_memory(driver.export_memory(ours))
            driver.copy(theirs + 16, ours, 64, 0)
            driver.copy(ours, theirs, 64, 0x7D0000000000)
            driver.close_memory(theirs)
            driver.free(ours)
            driver.create_event(interprocess=False)
            event = driver.create_event(interprocess=True)
            opened = driver.open_event(driver.export_event(event))
            driver.record(event, 0)
            assert (driver.is_done(event), driver.is_done(opened)) == (True, False)
            with pytest.raises(OSError, match="cuEventQuery failed with CUDA_ERROR_ILLEGAL_ADDR"):
                driver.is_done(3)
            with pytest.raises(OSError, match="64 bytes, not 65"):
                driver.open_memory(bytes(65))
            driver.destroy_event(opened)
        with pytest.raises(OSError, match="CUDA_ERROR_INVALID_DEVICE"), driver.using(2):
            pass

    result = finish(processes.start(processes.script(main), env=printing_driver))
    assert result.returncode == 0, result.stderr
    assert result.stdout.splitlines() == [
        "cuInit 0",
        "cuDevicePrimaryCtxRetain 1",
        "cuCtxPushCurrent c0",
        "cuMemAlloc 4096",
        "cuIpcGetMemHandle 7f0000000000",
        "cuIpcOpenMemHandle intact=1 1",  # CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS
        "cuMemcpyAsync 7e0000000010 7f0000000000 64 1",  # CU_STREAM_LEGACY
        "cuMemcpyAsync 7f0000000000 7e0000000000 64 7d0000000000",
        "cuIpcCloseMemHandle 7e0000000000",
        "cuMemFree 7f0000000000",
        "cuEventCreate 2",  # CU_EVENT_DISABLE_TIMING
        "cuEventCreate 6",  # And CU_EVENT_INTERPROCESS
        "cuIpcGetEventHandle e1",
        "cuIpcOpenEventHandle intact=1",
        "cuEventRecord e1 1",
        "cuEventDestroy e2",
        "cuCtxPopCurrent",
        "cuInit 0",
    ]


def test_a_job_on_host_memory_makes_no_call_to_the_driver(processes, printing_driver):
    async def main():
        async with open_world() as comm:
            await all_reduce(comm, np.ones(3))
            assert comm.peers[1 - comm.rank].gpu_channel is not None
        assert "cuda.bindings.driver" not in sys.modules

    result = processes.check(2, main, env=printing_driver)
    assert (result.stdout, result.stderr) == ("", "")


def test_without_a_driver_the_transport_is_skipped_in_silence_and_the_doctor_says_why(processes):
    async def main():
        async with open_world() as comm:
            assert await all_reduce(comm, 1) == 2

    if "no NVIDIA driver" not in (_driver.why_unavailable() or ""):
        pytest.skip("this host has a driver")
    assert processes.check(2, main).stderr == ""
    doctor = processes.command("doctor", "--transports", "cuda_ipc")
    assert "unavailable  there is no NVIDIA driver" in doctor.stdout
    with pytest.raises(OSError, match="cuInit failed"), _driver.using(0):
        pass


def test_the_stand_in_has_the_same_functions(processes, stand_in):
    code = "import inspect, sys, stand_in_driver as d\n"
    code += "for name in sys.argv[1:]: print(*inspect.signature(getattr(d, name)).parameters)"
    ours = {
        name: " ".join(inspect.signature(function).parameters)
        for name, function in inspect.getmembers(_driver, inspect.isfunction)
        if function.__module__ == _driver.__name__ and not name.startswith("_")
    }
    theirs = finish(processes.start("-c", code, *ours, env=stand_in))
    assert theirs.stdout.splitlines() == list(ours.values()), theirs.stderr
