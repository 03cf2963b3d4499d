"""Large arrays arrive intact, and take little memory besides their own."""

import subprocess

import numpy as np
import pytest

from nexus_collectives import all_reduce, broadcast
from nexus_trio import open_world
from support import MiB
from support.processes import peak_memory
from support.transports import config_for


@pytest.mark.gigabytes
@pytest.mark.parametrize(
    ("ranks", "transport", "dtype", "step"),
    [(2, "shm", "f", 1), (4, "shm", "f", 1), (2, "tcp", "f", 1), (2, "shm", "e", -1)],
)
def test_reducing_a_gibibyte_takes_at_most_64_mib_more(processes, ranks, transport, dtype, step):
    async def main(transport, dtype, step):
        x = np.ones(2**30 // np.dtype(dtype).itemsize, dtype)[::step]
        before = peak_memory()
        async with open_world(config_for(transport)) as comm:
            await all_reduce(comm, x)
        assert peak_memory() - before <= 64 * MiB
        bits = x.view(f"u{x.itemsize}")
        assert (x[0], bits.min()) == (comm.size, bits.max())

    processes.check(ranks, main, transport, dtype, step)


@pytest.mark.gigabytes
@pytest.mark.timeout(600)
@pytest.mark.parametrize("transport", ["shm", "tcp"])
@pytest.mark.parametrize("length", [2**31 + 1, 2**32 + 1])
def test_lengths_past_32_bits_arrive_intact(processes, transport, length):
    async def main(transport, length):
        pattern = (np.arange(4 * MiB - 1) % 251).astype(np.uint8)

        def parts(array):
            for start in range(0, length, len(pattern)):
                yield array[start : start + len(pattern)], pattern[: length - start]

        def holds(array, factor):
            return all(np.array_equal(part, values * factor) for part, values in parts(array))

        async with open_world(config_for(transport)) as comm:
            before = peak_memory()
            x = np.zeros(length, np.uint8)
            if comm.rank == 0:
                for part, values in parts(x):
                    part[:] = values
                del part
            await broadcast(comm, x)
            await all_reduce(comm, x)
            assert holds(x, 2)
            if comm.rank == 0:
                x *= 2
                await comm.send(x, 1)
                await comm.send(x, 1)
            else:
                await comm.recv_into(x, 0)
                assert holds(x, 4)
                del x
                assert holds(await comm.recv(0), 4)
            assert peak_memory() - before <= length + 64 * MiB

    processes.check(2, main, transport, length)


def test_a_small_dev_shm_is_no_limit(processes):
    async def main():
        import shutil

        assert shutil.disk_usage("/dev/shm").total == 64 * MiB
        async with open_world(config_for("shm")) as comm:
            x = await all_reduce(comm, np.ones(96 * MiB // 4, "f"))
            assert x.min() == x.max() == 2

    mount = "mount -t tmpfs -o size=64m tmpfs /dev/shm"
    container = ["unshare", "--map-root-user", "--mount", "sh", "-c", f'{mount} && exec "$@"', "sh"]
    if subprocess.run([*container, "true"], capture_output=True).returncode:
        pytest.skip("mount namespaces are not allowed here")
    processes.check(2, main, under=container)
