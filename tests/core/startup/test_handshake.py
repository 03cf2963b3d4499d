"""What the handshake does about someone on the path who lacks the key."""

import ssl
import struct
from contextlib import AsyncExitStack, suppress

import pytest
import trio
from trio.testing import lockstep_stream_pair, memory_stream_pair

from nexus_transports.quic import QuicTransport
from nexus_trio import AuthError, Config, Traits
from nexus_trio._channel import CHANNEL_ERRORS, Channel, read_exactly
from nexus_trio._errors import ProtocolError
from nexus_trio._security.auth import WIRE_VERSION, Credentials
from nexus_trio._security.certificate import make_context
from nexus_trio._security.tls import Session, TlsStream
from nexus_trio._startup.messages import Go
from support import KEY
from support.tcp_relay import HOST, splice

GREETING, PROOF = 93, 32  # Their sizes, as docs/wire-format.md has them.
PLAIN = Traits()


class End:
    """One end's handshake. `outcome` is its channel, or its error."""

    def __init__(self, *, dialed, traits=PLAIN, stream=None, **credentials):
        self.stream, self.wire = (stream, None) if stream else memory_stream_pair()
        self._credentials = Credentials(**{"key": KEY} | credentials)
        self._dialed, self._traits = dialed, traits

    async def run(self):
        try:
            self.outcome = await self._credentials.authenticate(
                self.stream, self._traits, dialed=self._dialed
            )
        except (AuthError, *CHANNEL_ERRORS) as error:
            self.outcome = error
            await self.stream.aclose()


async def shake(*ends, path):
    """Run the handshakes to their end, with the async function `path` in between."""

    async def run_path():
        with suppress(*CHANNEL_ERRORS):
            await path()

    async with trio.open_nursery() as outer:
        outer.start_soon(run_path)
        async with trio.open_nursery() as nursery:
            for end in ends:
                nursery.start_soon(end.run)
        outer.cancel_scope.cancel()
    return [end.outcome for end in ends]


async def meet(dialer=(), acceptor=(), **changes):
    one, other = End(dialed=True, **dict(dialer)), End(dialed=False, **dict(acceptor))
    return await shake(one, other, path=lambda: splice(one.wire, other.wire, **changes))


async def pass_proofs(dialer, acceptor):
    for size in (GREETING, PROOF):
        await acceptor.send_all(await read_exactly(dialer, size))
        await dialer.send_all(await read_exactly(acceptor, size))


def flipping(position):
    """Changes one bit of a stream."""
    passed = 0

    def change(data):
        nonlocal passed
        data, start = bytearray(data), passed
        passed += len(data)
        if start <= position < passed:
            data[position - start] ^= 2
        return data

    return change


def is_encrypted(outcome):
    assert isinstance(outcome, Channel), outcome
    return isinstance(outcome.stream, TlsStream)


async def test_both_ends_show_a_certificate_in_tls_1_3_even_on_a_stream_without_buffers():
    near, far = lockstep_stream_pair()
    ends = End(dialed=True, stream=near), End(dialed=False, stream=far)
    for channel in await shake(*ends, path=trio.sleep_forever):
        tls = channel.stream.session.tls
        assert (tls.version(), bool(tls.getpeercert())) == ("TLSv1.3", True)


@pytest.mark.parametrize(
    ("one", "other", "encrypted"),
    [
        ({}, {}, False),
        ({}, {"machine": "another"}, True),
        ({}, {"encrypt": True}, True),
        ({"encrypt": False}, {"machine": "another"}, True),
        ({"encrypt": False}, {"machine": "another", "encrypt": False}, False),
        ({"traits": Traits(same_host=True), "encrypt": True},) * 2 + (False,),
    ],
)
async def test_a_connection_on_loopback_is_encrypted_if_either_end_wants_it(one, other, encrypted):
    for dialer, acceptor in [(one, other), (other, one)]:
        (listener,) = await trio.open_tcp_listeners(0, host=HOST)
        near = await trio.testing.open_stream_to_socket_listener(listener)
        async with listener, near, await listener.accept() as far:
            ends = (
                End(dialed=True, stream=near, **dialer),
                End(dialed=False, stream=far, **acceptor),
            )
            outcomes = await shake(*ends, path=trio.sleep_forever)
        assert list(map(is_encrypted, outcomes)) == [encrypted] * 2


async def test_a_stream_that_may_leave_the_host_is_encrypted_though_both_ends_are_on_it():
    assert list(map(is_encrypted, await meet())) == [True, True]


async def test_a_wrong_key_is_an_error_at_both_ends_and_earns_no_proof():
    answer = bytearray()
    errors = await meet({"key": KEY.upper()}, back=lambda data: answer.extend(data) or data)
    assert answer[GREETING:] == bytes(PROOF)
    for error in errors:
        assert type(error) is AuthError
        assert KEY not in str(error).lower()


async def test_another_job_is_refused_at_both_ends():
    for error in await meet({"job": "one"}, {"job": "another"}):
        assert (type(error), str(error)) == (ProtocolError, "the other end belongs to another job")


async def test_a_wire_version_mismatch_names_both_versions_at_both_ends():
    def newer(data):  # So each end takes the other for one from the future.
        return data[:10] + struct.pack("<H", 777) + data[12:]

    for error in await meet(onward=newer, back=newer):
        assert type(error) is AuthError
        assert f"wire version 777, and this one {WIRE_VERSION}." in str(error)


@pytest.mark.parametrize("dialed", [True, False])
async def test_a_replayed_handshake_is_refused(dialed):
    recording = bytearray()
    recorder = {"back" if dialed else "onward": lambda data: recording.extend(data) or data}
    plain = {"encrypt": False}  # So that the proofs alone must do it.
    assert list(map(is_encrypted, await meet(plain, plain, **recorder))) == [False, False]
    victim = End(dialed=dialed, **plain)
    (error,) = await shake(victim, path=lambda: victim.wire.send_all(recording))
    assert type(error) is AuthError


async def test_a_dialer_refuses_its_own_handshake_reflected():
    victim = End(dialed=True, encrypt=False)

    async def mirror():
        async for data in victim.wire:
            await victim.wire.send_all(data)

    (error,) = await shake(victim, path=mirror)
    assert type(error) is AuthError


async def test_two_dialers_do_not_take_each_other_for_acceptors():
    one, other = End(dialed=True, encrypt=False), End(dialed=True, encrypt=False)
    errors = await shake(one, other, path=lambda: splice(one.wire, other.wire))
    assert list(map(type, errors)) == [AuthError, AuthError]


@pytest.mark.parametrize("direction", ["onward", "back"])
async def test_no_byte_of_a_greeting_or_a_proof_can_be_changed(direction):
    for position in range(GREETING + PROOF):
        outcomes = await meet(**{direction: flipping(position)})
        assert all(isinstance(each, Exception) for each in outcomes), position


async def test_encryption_cannot_be_turned_off_on_the_way():
    outcomes = await meet(onward=flipping(GREETING - 1), back=flipping(GREETING - 1))
    assert list(map(type, outcomes)) == [AuthError, AuthError]


@pytest.mark.parametrize("shows_certificate", [True, False])
async def test_a_relay_that_ends_tls_with_its_own_certificate_is_refused(shows_certificate):
    dialer, acceptor = End(dialed=True), End(dialed=False)

    async def end_tls(wire, dialed):
        context = make_context(b"the relay's own key", dialed=dialed)
        if dialed and not shows_certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        with suppress(*CHANNEL_ERRORS):
            await TlsStream(wire, Session(context, dialed=dialed)).shake_hands()

    async def relay():
        await pass_proofs(dialer.wire, acceptor.wire)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(end_tls, dialer.wire, False)
            nursery.start_soon(end_tls, acceptor.wire, True)

    for error in await shake(dialer, acceptor, path=relay):
        assert type(error) is AuthError
        assert "CERTIFICATE" in str(error)


async def test_a_relay_cannot_swap_the_tls_sessions_of_two_pairs():
    a, b, c, d = ends = [End(dialed=dialed) for dialed in (True, False, True, False)]

    async def relay():
        await pass_proofs(a.wire, b.wire)
        await pass_proofs(c.wire, d.wire)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(splice, a.wire, d.wire)
            nursery.start_soon(splice, c.wire, b.wire)

    outcomes = await shake(*ends, path=relay)
    assert list(map(type, outcomes)) == [EOFError, AuthError] * 2
    assert "another handshake" in str(b.outcome)


async def test_a_relay_that_ends_quics_tls_is_refused():
    quic = QuicTransport(Config())
    async with AsyncExitStack() as stack:
        pairs = []
        for _ in range(2):
            address, listener = await stack.enter_async_context(quic.listen(HOST))
            pairs += [
                await stack.enter_async_context(quic.connect(address)),
                await listener.accept(),
            ]
        near, front, back, far = pairs
        ends = [End(dialed=each is near, traits=quic.traits, stream=each) for each in (near, far)]
        errors = await shake(*ends, path=lambda: splice(front, back))
    assert list(map(type, errors)) == [AuthError, AuthError]


async def test_a_send_that_is_cancelled_before_it_begins_leaves_tls_whole():
    near, far = memory_stream_pair()
    ends = End(dialed=True, stream=near), End(dialed=False, stream=far)
    sender, receiver = await shake(*ends, path=trio.sleep_forever)
    with trio.move_on_after(0):
        await sender.send(Go())
    await sender.send(Go())
    assert await receiver.receive(Go) == Go()
