"""1 GiB for a reader that has stalled."""

import os
import time

import numpy as np
import pytest
import trio

from nexus_collectives import barrier
from nexus_trio import Config, open_world
from support import MiB
from support.processes import peak_memory

FABRIC = {
    "NEXUS_TRIO_FABRIC_BACKEND": "support.socket_fabric:fabric",
    "NEXUS_TRIO_FABRIC_DEVICE": "unix",
}


@pytest.mark.gigabytes
@pytest.mark.parametrize(
    ("transport", "encrypt"),
    [
        ("shm", False),
        ("tcp", False),
        ("tcp", True),
        ("streams", False),
        ("streams", True),
        ("fabric", False),
        ("quic", False),
    ],
)
def test_the_sender_waits_and_memory_is_bounded_at_both_ends(processes, transport, encrypt):
    async def main(transport, encrypt):
        from support.tcp_relay import PlainStreams

        transports = [PlainStreams if transport == "streams" else transport]
        async with open_world(Config(transports=transports, encrypt=encrypt)) as comm:
            x = np.ones(MiB // 8, np.int64)
            await barrier(comm)
            before = peak_memory()
            if comm.rank == 1:
                time.sleep(0.5)  # First its loop stands still, and then it only does not receive.
                await trio.sleep(0.5)
                open("reading", "x").close()
            for index in range(1024):
                if comm.rank == 0:
                    x[:] = index
                    await comm.send(x, 1)
                    assert index < 16 or os.path.exists("reading")
                else:
                    await comm.recv_into(x, 0)
                    assert x[0] == x[-1] == index
            assert peak_memory() - before < 64 * MiB

    processes.check(2, main, transport, encrypt, env=FABRIC)
