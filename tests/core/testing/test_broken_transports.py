"""`TransportTests` can fail: each fault here is caught by the test that is meant for it."""

import socket
import subprocess
import sys
import threading
from contextlib import ExitStack, asynccontextmanager, closing

import pytest
import trio

from nexus_transports.tcp import TcpTransport
from nexus_trio import Traits
from nexus_trio.lowlevel import expect_answers, join_address, split_address
from nexus_trio.testing import TransportTests
from nexus_trio.testing._conformance import subject as subject_module
from nexus_trio.testing._conformance.subject import Subject
from support.forked_peers import forked_peers  # noqa: F401
from support.one_sided import (
    AcceptorWaitsItsTurn,
    DialerWaitsItsTurn,
    LateAcceptorStarves,
    LateDialerStarves,
)
from support.transports import UnixTransport


class Plain(trio.abc.Stream, trio.abc.Listener):
    """Wraps a stream or a listener, under a name that `close_on_fork` does not look into."""

    def __init__(self, inner):
        self.inner = inner

    async def accept(self):
        return type(self)(await self.inner.accept())

    async def send_all(self, data):
        await self.inner.send_all(data)

    async def wait_send_all_might_not_block(self):
        await self.inner.wait_send_all_might_not_block()

    async def receive_some(self, max_bytes=None):
        return await self.inner.receive_some(max_bytes)

    async def aclose(self):
        await self.inner.aclose()


class Wrapped(UnixTransport):
    Stream = Plain

    @asynccontextmanager
    async def listen(self, host):
        async with super().listen(host) as (address, listener):
            yield address, self.Stream(listener)

    @asynccontextmanager
    async def connect(self, address):
        async with super().connect(address) as stream:
            yield self.Stream(stream)


class Reorders(Wrapped):
    class Stream(Plain):
        async def send_all(self, data):
            await super().send_all(data[65536:] + data[:65536])


class Truncates(Wrapped):
    class Stream(Plain):
        async def send_all(self, data):
            await super().send_all(data[: 2**22])


class EndsOnEmpty(Wrapped):
    class Stream(Plain):
        async def send_all(self, data):
            if not data:
                await self.inner.send_eof()
                await trio.sleep_forever()
            await super().send_all(data)


class Overshoots(Wrapped):
    class Stream(Plain):
        async def receive_some(self, max_bytes=None):
            return await super().receive_some()


class Bottomless(Wrapped):
    class Stream(Plain):
        async def send_all(self, data):
            await super().send_all(data if len(data) == 1 else b"")


class LosesOnCancel(Wrapped):
    class Stream(Plain):
        async def receive_some(self, max_bytes=None):
            data = await super().receive_some(max_bytes)
            await trio.lowlevel.checkpoint()
            return data


class DropsOnClose(Wrapped):
    class Stream(Plain):
        async def send_all(self, data):
            await super().send_all(data[:16384])  # As if the rest still lay in a buffer.


class NeverEnds(Wrapped):
    traits = Traits(same_host=True, lifeline=True)

    class Stream(Plain):
        async def receive_some(self, max_bytes=None):
            return await super().receive_some(max_bytes) or await trio.sleep_forever()


class HidesItsSocket(Wrapped):
    traits = Traits(same_host=True, lifeline=True)


class Impatient(HidesItsSocket):
    class Stream(Plain):
        async def receive_some(self, max_bytes=None):
            with trio.move_on_after(1):
                return await super().receive_some(max_bytes)
            return b""


class Unbound(UnixTransport):
    traits = Traits(same_host=True, encrypted=True)


class BoundApart(Wrapped):
    traits = Unbound.traits

    class Stream(Plain):
        @property
        def channel_binding(self):
            return id(self).to_bytes(8)


class ClaimsOtherHosts(UnixTransport):
    traits = Traits()


class IgnoresItsHost(TcpTransport):
    def listen(self, host):
        return super().listen("127.0.0.2")


class HiddenTcp(Wrapped):
    """TCP whose sockets the core cannot see, so that it cannot put anything right."""

    traits = Traits()

    def __init__(self, config):
        self.config = config

    def prepare(self, sock):
        pass

    def address(self, host, port):
        return join_address(host, port)

    @asynccontextmanager
    async def listen(self, host):
        [listener] = await trio.open_tcp_listeners(0, host=host)
        with listener.socket as sock:
            self.prepare(sock)
            yield self.address(host, sock.getsockname()[1]), self.Stream(listener)

    @asynccontextmanager
    async def connect(self, address):
        async with await trio.open_tcp_stream(*split_address(address)) as stream:
            self.prepare(stream.socket)
            yield self.Stream(stream)


class ExpectsAnswers(HiddenTcp):
    def prepare(self, sock):
        expect_answers(sock, self.config.unreachable_timeout)


class GivesUpAFullWindow(HiddenTcp):
    def prepare(self, sock):
        limit = int(1000 * self.config.unreachable_timeout) // 4
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, limit)


class HasAUrl(HiddenTcp):
    def address(self, host, port):
        return f"tcp://{host}:{port}"


class ListensOnce(UnixTransport):
    listening = None

    @asynccontextmanager
    async def listen(self, host):
        if self.listening is not None:
            yield self.listening
            return
        async with super().listen(host) as self.listening:
            yield self.listening


class AcceptsAhead(UnixTransport):
    @asynccontextmanager
    async def listen(self, host):
        async def accept_all():
            while True:
                accepted.enter_context((await listener.accept()).socket)

        with ExitStack() as accepted:
            async with super().listen(host) as (address, listener), trio.open_nursery() as nursery:
                nursery.start_soon(accept_all)
                yield address, listener
                nursery.cancel_scope.cancel()


class GreetsInAccept(Wrapped):
    class Stream(Plain):
        async def accept(self):
            stream = await super().accept()
            with ExitStack() as cancelled:
                await trio.lowlevel.wait_readable(cancelled.enter_context(stream.inner.socket))
                cancelled.pop_all()
            return stream


leaked = []


class Leaks(UnixTransport):
    def connect(self, address):
        leaked.append(socket.socket(socket.AF_UNIX))
        return super().connect(address)


class LeaksWhenCancelled(UnixTransport):
    @asynccontextmanager
    async def connect(self, address):
        leaked.append(sock := socket.socket(socket.AF_UNIX))
        async with super().connect(address) as stream:
            yield stream
            await trio.lowlevel.checkpoint()
        sock.close()


class PlainLink:
    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)


class WrappedLinks(TcpTransport):
    Link = PlainLink

    @asynccontextmanager
    async def open_link(self, stream, *, dialed):
        async with super().open_link(stream, dialed=dialed) as link:
            yield self.Link(link)


class KeepsThePayload(WrappedLinks):
    class Link(PlainLink):
        kept = None

        def send(self, head, payload):
            if room := self.writable():
                self.kept = head, payload
            return room

        def writable(self):
            if self.kept and self.inner.send(*self.kept):
                self.kept = None
            return not self.kept

        @property
        def backlog(self):
            return bool(self.kept) or self.inner.backlog


class PeekConsumes(WrappedLinks):
    class Link(PlainLink):
        def peek(self):
            if frame := self.inner.peek():
                self.inner.release()
            return frame


class LosesWakeUps(WrappedLinks):
    class Link(PlainLink):
        async def wait_readable(self):
            await trio.lowlevel.wait_readable(self.inner._socket)


class SkipsEmptyFrames(WrappedLinks):
    class Link(PlainLink):
        def send(self, head, payload):
            return not payload or self.inner.send(head, payload)


class NeedsALongHead(WrappedLinks):
    class Link(PlainLink):
        def send(self, head, payload):
            return len(head) < 16 or self.inner.send(head, payload)


class NeverRaisesEof(WrappedLinks):
    class Link(PlainLink):
        def peek(self):
            try:
                return self.inner.peek()
            except EOFError:
                return None


def run(plugin, test, time_limit=30, **parameters):
    with closing(Subject(plugin, False, time_limit)) as subject:
        getattr(TransportTests(), f"test_{test}")(subject, **parameters)


def case(plugin, test, text, **options):
    return pytest.param(plugin, test, text, options, id=f"{plugin.__name__}-{test}")


KILLED = "a_lifeline_ends_when_its_peer_is_killed"
ONE_END = "frames_arrive_though_only_one_end_sends"
ONE_RANK = "messages_arrive_though_only_one_rank_sends"
LATE = "a_full_link_waits_for_a_late_reader_at_either_end"
SILENT = "silent_callers_take_few_descriptors_and_keep_nobody_out"
PORT = "it_listens_on_the_port_that_the_user_has_fixed"
HANG = "still waits after"


@pytest.mark.parametrize(
    ("plugin", "test", "text", "options"),
    [
        case(Reorders, "bytes_arrive_in_order_both_ways_at_once", "not the ones that were sent"),
        case(Truncates, "a_large_send_arrives_whole", HANG, time_limit=0.5),
        case(EndsOnEmpty, "an_empty_send_does_not_end_the_stream", "ended after 0"),
        case(Overshoots, "a_receive_gives_no_more_than_was_asked_for", "gave b'abc'"),
        case(Bottomless, "a_sender_waits_for_a_slow_reader", "took 128 MiB", end=0),
        case(LosesOnCancel, "a_cancelled_receive_loses_nothing", "lost a byte"),
        case(DropsOnClose, "the_last_bytes_come_before_the_end", "ended after 16384", end=0),
        case(NeverEnds, KILLED, "outlives a killed peer", role="echo", time_limit=12),
        case(HidesItsSocket, KILLED, "close_on_fork", role="fork_and_echo", time_limit=12),
        case(Impatient, "a_lifeline_outlasts_a_peer_that_stands_still", "silence for death"),
        case(Unbound, "encrypted_streams_have_a_channel_binding", "need a `channel_binding`"),
        case(BoundApart, "encrypted_streams_have_a_channel_binding", "ends of a stream differ"),
        case(ClaimsOtherHosts, "only_same_host_transports_rest_on_unix_sockets", "same_host"),
        case(IgnoresItsHost, "it_listens_only_on_the_host_that_it_is_given", "127.0.0.2"),
        case(HiddenTcp, PORT, "must bind to the port in `config.listen`"),
        case(HasAUrl, PORT, "was to listen on port"),
        case(
            HasAUrl,
            "the_core_can_put_another_host_in_its_address",
            "join_address",
            host="127.0.0.1",
        ),
        case(ListensOnce, "it_can_listen_twice", "one address"),
        case(AcceptsAhead, SILENT, "have taken 100 descriptors"),
        case(GreetsInAccept, SILENT, HANG, time_limit=1),
        case(DialerWaitsItsTurn, ONE_END, HANG, end=0, time_limit=0.5),
        case(AcceptorWaitsItsTurn, ONE_END, HANG, end=1, time_limit=0.5),
        case(DialerWaitsItsTurn, ONE_RANK, HANG, sender=1, time_limit=0.5),
        case(AcceptorWaitsItsTurn, ONE_RANK, HANG, sender=0, time_limit=0.5),
        case(LateDialerStarves, LATE, HANG, time_limit=4),
        case(LateAcceptorStarves, LATE, HANG, time_limit=4),
        case(GivesUpAFullWindow, LATE, "broke while its reader was busy"),
        case(GivesUpAFullWindow, "a_rank_that_stands_still_has_not_failed", "only computed"),
        case(NeedsALongHead, "messages_arrive_when_the_core_encrypts_them", HANG, time_limit=1),
        case(Leaks, "no_descriptor_is_left_open", "still open: socket"),
        case(LeaksWhenCancelled, "no_descriptor_is_left_open", "still open: socket"),
        case(KeepsThePayload, "a_link_fills_up_and_keeps_no_hold_on_what_it_took", "frame 0"),
        case(PeekConsumes, "a_frame_is_lent_until_it_is_released", "without a release"),
        case(SkipsEmptyFrames, "frames_of_any_size_arrive_whole_and_in_order", "not the one"),
        case(NeverRaisesEof, "the_last_frames_come_before_the_end", HANG, end=1, time_limit=0.5),
        case(
            LosesWakeUps,
            "a_reader_wakes_for_a_frame_that_another_task_has_peeked_at",
            HANG,
            time_limit=0.5,
        ),
    ],
)
def test_a_fault_is_caught(plugin, test, text, options, monkeypatch):
    monkeypatch.setenv("CI", "true")  # There pytest explains an assert at any length.
    try:
        with pytest.raises(AssertionError, match=text) as caught:
            run(plugin, test, **options)
        assert len(str(caught.value)) < 1000
    finally:
        while leaked:
            leaked.pop().close()


@pytest.mark.parametrize("plugin", [Wrapped, WrappedLinks])
def test_the_wrappers_alone_do_not_hang(plugin):
    run(plugin, "a_large_send_arrives_whole")
    run(plugin, "the_last_frames_come_before_the_end", end=1)
    run(plugin, "a_reader_wakes_for_a_frame_that_another_task_has_peeked_at")


def test_expect_answers_spares_a_busy_reader_even_where_the_core_cannot_see_the_socket():
    run(ExpectsAnswers, LATE)


def test_the_time_limit_holds_for_a_transport_that_blocks_the_event_loop(monkeypatch):
    monkeypatch.setattr(subject_module, "_CANCELLING_TIME", 0.1)
    released = threading.Event()

    class Blocks(UnixTransport):
        def listen(self, host):
            released.wait()
            raise OSError("released")

    try:
        with pytest.raises(AssertionError, match="blocks the event loop"):
            run(Blocks, "a_large_send_arrives_whole", time_limit=0.1)
    finally:
        released.set()


def test_a_class_that_no_other_process_can_find_is_refused_with_advice():
    class Local(UnixTransport):
        pass

    with pytest.raises(TypeError, match=r"top level.*in_process = True"):
        run(Local, "a_killed_rank_has_failed")


def test_a_transport_within_one_process_is_spared_the_second_process():
    with pytest.raises(pytest.skip.Exception, match="one process"):
        TransportTests().test_a_killed_rank_has_failed(Subject(UnixTransport, True, 30))


def test_the_testing_package_needs_no_pytest():
    code = "import sys; sys.modules['pytest'] = None; import nexus_trio.testing"
    subprocess.run([sys.executable, "-c", code], check=True)
