"""Whether a transport is what its `Traits` say."""

import signal
import socket
import subprocess
from contextlib import suppress

import pytest
import trio

from ..._cli.doctor.sides import open_side
from .descriptors import NewDescriptors
from .streams import BROKEN, expect
from .subject import Subject, timed


async def _address_of(peer: "subprocess.Popen[bytes]") -> str:
    assert peer.stdout is not None
    await trio.lowlevel.wait_readable(peer.stdout)
    line = peer.stdout.readline()
    assert line, "the other process could not listen: see its standard error"
    return line.decode().removesuffix("\n")


async def _echo(stream: trio.abc.Stream) -> None:
    await stream.send_all(b"!")
    await expect(stream, b"!")


class TraitTests:
    @pytest.mark.parametrize("role", ["echo", "fork_and_echo"], ids=["alone", "forked"])
    @timed
    async def test_a_lifeline_ends_when_its_peer_is_killed(
        self, subject: Subject, role: str
    ) -> None:
        if not subject.traits.lifeline:
            pytest.skip("it does not claim `lifeline`")
        peer = subject.start_peer(role, 0)
        async with open_side(subject.create(1)) as side:
            stream = await side.dial(await _address_of(peer))
            await _echo(stream)
            peer.kill()
            # The limits after which a transport may give up a silent peer are further off.
            with trio.move_on_after(subject.time_limit / 6) as waiting, suppress(*BROKEN):
                assert await stream.receive_some(1) == b"", "more came than was sent"
            assert not waiting.cancelled_caught, (
                "it claims `lifeline`, but its stream outlives a killed peer"
                if role == "echo"
                else "a forked child keeps the stream open. See `lowlevel.close_on_fork`."
            )

    @timed
    async def test_a_lifeline_outlasts_a_peer_that_stands_still(self, subject: Subject) -> None:
        if not subject.traits.lifeline:
            pytest.skip("it does not claim `lifeline`")
        peer = subject.start_peer("echo", 0, unreachable_timeout=1)
        async with open_side(subject.create(1, unreachable_timeout=1)) as side:
            stream = await side.dial(await _address_of(peer))
            peer.send_signal(signal.SIGSTOP)
            with trio.move_on_after(1.5) as waiting, suppress(*BROKEN):
                await stream.receive_some(1)
            assert waiting.cancelled_caught, "it claims `lifeline`, but takes silence for death"
            peer.send_signal(signal.SIGCONT)
            await _echo(stream)

    @timed
    async def test_encrypted_streams_have_a_channel_binding(self, subject: Subject) -> None:
        if not subject.traits.encrypted:
            pytest.skip("it does not claim `encrypted`")
        async with subject.open_pair() as pair:
            near, far = (getattr(each, "channel_binding", None) for each in await pair.streams())
            assert all(isinstance(each, bytes) and each for each in (near, far)), (
                "it claims `encrypted`, so its streams need a `channel_binding` of some bytes"
            )
            assert near == far, "the two ends of a stream differ in their `channel_binding`"

    @timed
    async def test_only_same_host_transports_rest_on_unix_sockets(self, subject: Subject) -> None:
        if subject.traits.same_host or subject.in_process:
            pytest.skip("it does not claim to reach other hosts")
        opened = NewDescriptors()
        async with subject.open_pair() as pair:
            await pair.streams()
            assert {family for family, _ in opened.sockets()} != {socket.AF_UNIX}, (
                "it has only Unix sockets, so its traits need `same_host=True`"
            )
