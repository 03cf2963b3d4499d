"""Worlds whose links are encrypted, and what someone on the path gets to see and do."""

import os
import signal
import subprocess
import sys

import numpy as np
import pytest
import trio

from nexus_collectives import all_reduce, barrier
from nexus_transports.fabric import EmulatedFabric, FabricTransport
from nexus_transports.tcp import TcpTransport
from nexus_trio import AuthError, Config, NexusError, PeerFailed, open_world, run_local
from nexus_trio._security import records
from support import KEY
from support.every_collective import check
from support.hosts import PORT, succeed
from support.processes import finish
from support.tcp_relay import OwnMachine, PlainStreams, Tap

SECRET = b"a payload that everyone knows"

each_plugin = pytest.mark.parametrize("plugin", [TcpTransport, PlainStreams])


async def on_two_machines(main, tap, plugin, address, **settings):
    """Run two ranks, with all that passes between them tapped. Return their errors."""
    errors = []

    async def run(rank, rendezvous):
        OwnMachine(f"machine {rank}").enter()
        config = Config(
            rendezvous=rendezvous, size=2, rank=rank, key=KEY, transports=[tapped], **settings
        )
        try:
            async with open_world(config) as comm:
                await main(comm)
        except NexusError as error:
            errors.append(error)

    tapped = tap.on(plugin)
    async with tap.before(address) as detour, trio.open_nursery() as nursery:
        nursery.start_soon(run, 0, address)
        nursery.start_soon(run, 1, detour)
    return errors


@each_plugin
@pytest.mark.parametrize("encrypt", [None, False])
async def test_a_relay_finds_neither_the_key_nor_a_payload(free_address, plugin, encrypt):
    async def main(comm):
        for value in (SECRET, SECRET * 50_000):
            assert await comm.sendrecv(value, 1 - comm.rank, 1 - comm.rank) == value
        await barrier(comm)
        if comm.rank:
            raise NexusError("last words")

    tap = Tap()
    errors = await on_two_machines(main, tap, plugin, free_address, encrypt=encrypt)
    assert ["last words" in str(error) for error in errors] == [True, True]
    assert not tap.saw(KEY.encode())
    # On the link, on the lifeline and at the rendezvous. Unencrypted, the tap does find them.
    for text in (SECRET, b"last words", b"Roster"):
        assert tap.saw(text) == (encrypt is False)


@each_plugin
async def test_a_bit_that_is_changed_on_the_way_gives_an_error_and_no_wrong_number(
    free_address, plugin
):
    def flip(data):
        return data if len(data) < 5000 else data[:4000] + bytes([data[4000] ^ 1]) + data[4001:]

    async def main(comm):
        tap.change = flip
        await all_reduce(comm, np.ones(2000))
        pytest.fail("it has returned")

    tap = Tap()
    errors = await on_two_machines(main, tap, plugin, free_address)
    assert len(errors) == 2
    assert "encrypted data was changed on its way" in str(errors[0])


@pytest.mark.parametrize(
    "plugin", [TcpTransport, PlainStreams, FabricTransport.using(EmulatedFabric(), "emu0")]
)
async def test_every_collective_works_encrypted_and_across_key_updates(plugin, monkeypatch):
    monkeypatch.setattr(records, "_RECORDS_PER_KEY", 5)
    await run_local(3, check, config=Config(transports=[plugin], encrypt=True))


@each_plugin
async def test_a_relay_does_not_find_the_secrets_of_a_link(free_address, plugin, monkeypatch):
    def note(inner, *pair, real=records.EncryptedLink):
        secrets.update(pair)
        return real(inner, *pair)

    monkeypatch.setattr(records, "EncryptedLink", note)
    secrets, tap = set(), Tap()
    assert not await on_two_machines(barrier, tap, plugin, free_address)
    assert len(secrets) == 2 and not any(map(tap.saw, secrets))


def test_a_job_on_one_host_does_not_import_cryptography():
    code = (
        "import sys, trio, nexus_trio, nexus_collectives; "
        "trio.run(nexus_trio.run_local, 2, nexus_collectives.barrier); "
        "print('cryptography' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


@pytest.mark.parametrize("busy", [False, True])
def test_a_killed_peer_has_exited_though_tls_was_not_closed(processes, busy):
    async def main(busy):
        config = Config(transports="tcp", encrypt=True)
        async with open_world(config, on_failure="manual") as comm:
            await barrier(comm)
            if comm.rank == 1:  # It has dialed one of the others, and accepted the other.
                await comm.recv(0)
                os.kill(os.getpid(), signal.SIGKILL)
            try:
                await comm.send("now", 1)
                while busy:  # It dies with this unread, so its links are reset.
                    await comm.send(bytes(2**20), 1)
                await comm.recv(1)
            except PeerFailed as error:
                print(error.kind)

    job = processes.check(3, main, busy, options=["--min", "2"])
    assert sorted(job.stdout.splitlines()) == ["[0] exited", "[2] exited"]


@pytest.mark.parametrize("transport", ["tcp", "quic"])
def test_a_host_with_another_key_is_told_how_to_share_one(hosts, transport):
    async def main():
        async with open_world() as comm:
            print(await all_reduce(comm, 1))

    a, b = hosts.add(2)
    address = f"{'quic://' * (transport == 'quic')}{a.address}:{PORT}"
    settings = {"rendezvous": address, "size": 2, "transports": transport}
    founder = a.start(main, rank=0, **settings)
    last_line = finish(b.start(main, rank=1, key=KEY.upper(), **settings)).stderr.splitlines()[-1]
    for words in (AuthError.__name__, address, "nexus-trio keygen", "NEXUS_TRIO_KEY"):
        assert words in last_line
    assert f"refused a connection from {b.address}" in founder.stderr.readline()
    assert succeed([b.start(main, rank=1, **settings), founder]) == ["2", "2"]


@pytest.mark.parametrize("rank_1_is", ["on the relay's host", "turned back to its own"])
def test_what_crosses_a_real_network_is_encrypted_by_default(hosts, rank_1_is):
    async def relay(own, ports, target):
        from support.tcp_relay import splice

        seen = bytearray()

        async def handle(front):
            def note(data):
                return seen.extend(data) or data

            port = front.socket.getsockname()[1]
            await splice(front, await trio.open_tcp_stream(target, port), note, note)

        async with trio.open_nursery() as nursery:
            for port in ports:
                listeners = await trio.open_tcp_listeners(port, host=own)
                nursery.start_soon(trio.serve_listeners, handle, listeners)
            print("ready", flush=True)
            await trio.to_thread.run_sync(sys.stdin.readline)
            nursery.cancel_scope.cancel()
        print(len(seen) > 20_000, b"secret" in seen)

    async def main():
        async with open_world() as comm:
            assert await comm.sendrecv("secret" * 2000, 1 - comm.rank, 1 - comm.rank)

    a, b = hosts.add(2)
    tap = b.start(relay, b.address, [PORT + 1], a.address)
    assert tap.stdout.readline() == "ready\n"
    settings = {"rendezvous": f"{a.address}:{PORT}", "size": 2, "transports": "tcp"}
    ranks = [
        a.start(main, rank=0, listen=f"{a.address}:{PORT + 1}", advertise=b.address, **settings),
        (b if rank_1_is == "on the relay's host" else a).start(main, rank=1, **settings),
    ]
    succeed(ranks)
    assert succeed([tap]) == ["True False"]
