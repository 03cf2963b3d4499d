"""Whole worlds on a fabric, and the ways to choose one."""

import re

import pytest
import trio

import nexus_transports.fabric
from collectives.test_reference import check
from nexus_transports.fabric import EmulatedFabric, FabricTransport
from nexus_trio import Config, ConfigError, NexusError, PeerFailed, TransportUnavailable, run_local
from support import ROOT

BACKEND, DEVICE = "NEXUS_TRIO_FABRIC_BACKEND", "NEXUS_TRIO_FABRIC_DEVICE"
BETWEEN_PROCESSES = {
    "NEXUS_TRIO_TRANSPORTS": "fabric",
    BACKEND: "support.socket_fabric:fabric",
    DEVICE: "unix",
}


def on(fabric, *others, **settings):
    return Config(transports=[FabricTransport.using(fabric, "emu0"), *others], **settings)


async def transports_in_use(comm):
    return {each.transport for each in comm.stats().values()}


def test_public_names():
    visible = {name for name in vars(nexus_transports.fabric) if not name.startswith("_")}
    expected = {"Completion", "EmulatedFabric", "Endpoint", "Fabric", "FabricTransport"}
    assert set(nexus_transports.fabric.__all__) == visible == expected


@pytest.mark.parametrize(("size", "topology"), [(3, "full_mesh"), (4, "k_regular:2")])
async def test_every_collective_passes_over_the_emulated_fabric(size, topology):
    fabric = EmulatedFabric()
    await run_local(size, check, config=on(fabric, topology=topology))
    assert len(fabric.messages) == size * (size - 1 if topology == "full_mesh" else 2)


def test_every_collective_passes_between_processes_on_a_back_end_that_the_environment_names(
    processes,
):
    async def main():
        from collectives.test_reference import check

        async with open_world() as comm:  # noqa: F821
            await check(comm)
            print(*{each.transport for each in comm.stats().values()})

    output = processes.check(2, main, env=BETWEEN_PROCESSES).stdout
    assert sorted(output.splitlines()) == [f"[{rank}] fabric" for rank in range(2)]


@pytest.mark.parametrize("encrypt", [False, True])
async def test_a_payload_shows_on_the_fabric_only_if_it_is_not_encrypted(encrypt):
    secret, frames = b"a known payload" * 50_000, []

    class Tapped(EmulatedFabric):
        def open(self, *args):
            register = (end := super().open(*args)).register
            end.register = lambda frame: frames.append(frame) or register(frame)
            return end

    async def main(comm):
        assert await comm.sendrecv(secret, 1 - comm.rank, 1 - comm.rank) == secret

    await run_local(2, main, config=on(Tapped(), encrypt=encrypt))
    assert any(secret[:15] in bytes(frame) for frame in frames) != encrypt


async def test_a_lost_last_message_is_an_error_that_names_the_peer():
    fabric = EmulatedFabric()

    async def main(comm):
        if comm.rank == 0:
            fabric.lose(0, 1, nth=fabric.messages[0, 1] + 1)
            await comm.send("never seen", 1)
        with pytest.raises(NexusError, match=r"its fabric link broke .* was lost") as caught:
            await comm.recv(1 - comm.rank)
        return caught.value

    errors = await run_local(2, main, config=on(fabric), on_failure="manual")
    assert not fabric.unfired
    blamed = [(rank, e.ranks, e.kind) for rank, e in enumerate(errors) if isinstance(e, PeerFailed)]
    assert blamed
    assert all(rest == [(1 - rank,), "unreachable"] for rank, *rest in blamed)


class Unplugged(EmulatedFabric):
    def __init__(self, rank):
        super().__init__()
        self.rank = rank

    def open(self, device, rank, peer):
        if rank == self.rank:
            raise OSError(f"{device} is unplugged")
        return super().open(device, rank, peer)


@pytest.mark.parametrize("rank", [0, 1])
async def test_a_device_that_cannot_be_opened_is_named_or_the_next_transport_is_used(rank):
    with pytest.raises(TransportUnavailable, match="emu0 is unplugged"):
        await run_local(2, transports_in_use, config=on(fabric := Unplugged(rank)))
    assert await run_local(2, transports_in_use, config=on(fabric, "tcp")) == [{"tcp"}] * 2


async def test_no_endpoint_outlives_its_world():
    opened = []

    class Noted(EmulatedFabric):
        def open(self, *args):
            opened.append(super().open(*args))
            return opened[-1]

    assert await run_local(3, transports_in_use, config=on(Noted())) == [{"fabric"}] * 3
    assert len(opened) == 6
    for endpoint in opened:
        with pytest.raises(trio.ClosedResourceError):
            endpoint.poll()


@pytest.mark.parametrize(
    ("env", "error", "complaint"),
    [
        ({DEVICE: "absent0"}, TransportUnavailable, "no RDMA (device|port)"),
        ({BACKEND: "no_such_module:x"}, TransportUnavailable, "No module named 'no_such_module'"),
        ({BACKEND: "support.socket_fabric:x"}, TransportUnavailable, "has no attribute 'x'"),
        ({BACKEND: "a b"}, TransportUnavailable, "cannot be loaded as module:attribute"),
        (
            {BACKEND: "support.socket_fabric:SocketFabric"},
            ConfigError,
            "an instance of a Fabric class",
        ),
        ({BACKEND: "support.socket_fabric:fabric"}, ConfigError, f"set {DEVICE}"),
    ],
)
async def test_the_entry_point_says_what_it_lacks(monkeypatch, env, error, complaint):
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(error, match=complaint):
        await run_local(2, transports_in_use, config=Config(transports="fabric"))


@pytest.mark.parametrize(
    ("fabric", "device", "error"),
    [
        (EmulatedFabric, "emu0", TypeError),
        ("emu0", EmulatedFabric(), TypeError),
        (EmulatedFabric(), 0, TypeError),
        (EmulatedFabric(), "", ValueError),
    ],
)
def test_using_refuses_wrong_arguments(fabric, device, error):
    with pytest.raises(error, match=r"fabric must be|device"):
        FabricTransport.using(fabric, device)


def test_the_example_in_the_docs_prints_what_it_says(processes, tmp_path):
    page = (ROOT / "docs/fabric.md").read_text()
    code, shown = re.search(r"```python\n(.*?)```.*?```text\n(.*?)```", page, re.DOTALL).groups()
    (tmp_path / "example.py").write_text(code)
    stdout, stderr = processes.start("example.py").communicate()
    pattern = ".*".join(map(re.escape, shown.split("…")))
    assert re.fullmatch(pattern, stdout), stdout + stderr
