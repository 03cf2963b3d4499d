"""Where `listen` listens, what it tells peers, and what callers that say nothing can do to it."""

import random
import socket
from contextlib import AsyncExitStack, ExitStack, suppress
from typing import Any

import pytest
import trio
import trio.testing

from ..._addresses import join_address
from ..._cli.doctor.sides import GREETING, Pair, open_side
from ..._errors import ConfigError, TransportUnavailable
from ..._startup.accepting import MAX_HANDSHAKES
from ..._startup.dialing import network_address
from ..._startup.listening import open_listener
from .descriptors import NewDescriptors
from .subject import HOST, QUIET, Subject, timed

_IP = (socket.AF_INET, socket.AF_INET6)
_SILENT_CALLERS = 100


def _free_port() -> int:
    """It is below those that the kernel hands out, so nobody is given it in the meantime."""
    while True:
        port = random.SystemRandom().randrange(10_000, 30_000)
        with (
            suppress(OSError),
            socket.socket() as tcp,
            socket.socket(type=socket.SOCK_DGRAM) as udp,
        ):
            tcp.bind((HOST, port))
            udp.bind((HOST, port))
            return port


def _skip_unless_on_a_network(subject: Subject) -> None:
    if subject.traits.same_host or subject.in_process:
        pytest.skip("it does not claim to reach other hosts")


class ListenerTests:
    @timed
    async def test_it_listens_only_on_the_host_that_it_is_given(self, subject: Subject) -> None:
        opened = NewDescriptors()
        async with subject.open_pair():
            for family, address in opened.sockets():
                if family in _IP and address[1]:
                    assert address[0].removeprefix("::ffff:") == HOST, (
                        f"it was to listen on {HOST}, but is bound to {address[0]}"
                    )

    @timed
    async def test_it_listens_on_the_port_that_the_user_has_fixed(self, subject: Subject) -> None:
        _skip_unless_on_a_network(subject)
        fixed = join_address(HOST, port := _free_port())
        transport, opened = subject.create(0, listen=fixed), NewDescriptors()
        listening = open_listener(subject.name, transport, HOST, subject.config(listen=fixed))
        async with AsyncExitStack() as stack:
            try:
                address, listener = await stack.enter_async_context(listening)
            except ConfigError as error:
                raise AssertionError(str(error)) from error
            ports = {where[1] for family, where in opened.sockets() if family in _IP} - {0}
            assert not ports or port in ports, (
                f"it was to listen on port {port}, from `config.listen`, but has taken {min(ports)}"
            )
            async with open_side(transport) as acceptor, open_side(subject.create(1)) as dialer:
                await Pair(dialer, acceptor, address, listener).streams()
                acceptor.leave()

    @pytest.mark.parametrize("host", [HOST, "::1"])
    @timed
    async def test_the_core_can_put_another_host_in_its_address(
        self, subject: Subject, host: str
    ) -> None:
        """It does so for `advertise`, and for a rank that listens on 0.0.0.0."""
        _skip_unless_on_a_network(subject)
        refusals = () if host == HOST else (OSError, ConfigError, TransportUnavailable)
        with suppress(*refusals):  # Neither a host nor a transport has to have IPv6.
            async with subject.create(0).listen(host) as (address, _):
                assert host not in address or network_address(address), (
                    f"its address {address!r} has the host in it, so it must be what "
                    "`lowlevel.join_address(host, port)` gives"
                )

    @timed
    async def test_it_can_listen_twice(self, subject: Subject) -> None:
        """A rank that has both IPv4 and IPv6 listens on each."""
        async with subject.open_pair() as first:
            second = Pair(*first.sides, *await first.sides[1].listen())
            assert first.address != second.address, "two listeners have one address"
            await first.streams()
            await second.streams()

    @timed
    async def test_silent_callers_take_few_descriptors_and_keep_nobody_out(
        self, subject: Subject
    ) -> None:
        async def greet(stream: trio.abc.Stream) -> None:
            async with stream:
                if await stream.receive_some(1):
                    await stream.send_all(GREETING)
                await trio.sleep_forever()

        async def accept_all(listener: trio.abc.Listener[Any]) -> None:
            while True:
                nursery.start_soon(greet, await listener.accept())

        opened = NewDescriptors()
        async with subject.open_pair() as pair, trio.open_nursery() as nursery:
            targets, opened = opened.sockets(listening=True)[:1], NewDescriptors()
            with ExitStack() as callers:
                for family, address in targets * _SILENT_CALLERS:
                    caller = callers.enter_context(socket.socket(family))
                    caller.setblocking(False)
                    caller.connect_ex(address)
                await trio.sleep(QUIET)
                taken = len(opened.numbers()) - len(targets) * _SILENT_CALLERS
                assert taken <= MAX_HANDSHAKES, (
                    f"silent callers have taken {taken} descriptors. Leave callers in the kernel's "
                    "backlog until the core calls `accept`."
                )
                nursery.start_soon(accept_all, pair.listener)
                await trio.testing.wait_all_tasks_blocked()
                await pair.sides[0].dial(pair.address)
                nursery.cancel_scope.cancel()
