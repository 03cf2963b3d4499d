"""The transport under the real engine."""

import random
import signal
import socket
from collections.abc import Iterator
from contextlib import contextmanager

import pytest
import trio

from ..._cli.doctor.trials import one_way
from ..._communicator import Communicator
from ..._errors import PeerFailed, RemoteError
from ..._local import run_local
from ..._transport import MAX_PAYLOAD
from ..._world import open_world
from .descriptors import NewDescriptors
from .subject import HOST, LATE, QUIET, MiB, Subject, require_same, timed


async def _pass_round(comm: Communicator, sizes: list[int]) -> None:
    right, left = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
    mine, theirs = random.Random(comm.rank), random.Random(left)
    async with trio.open_nursery() as nursery:

        @nursery.start_soon
        async def send() -> None:
            for size in sizes:
                await comm.send(mine.randbytes(size), right)

        for number, size in enumerate(sizes):
            received = await comm.recv(left)
            require_same(received, theirs.randbytes(size), f"message {number} is not what was sent")


@contextmanager
def _reserve_address() -> Iterator[str]:
    """An address on which rank 0 can listen, and that the kernel gives to nobody else."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((HOST, 0))
        yield f"{HOST}:{holder.getsockname()[1]}"


class WorldTests:
    @timed
    async def test_messages_of_any_size_arrive_in_order(self, subject: Subject) -> None:
        sizes = [0, 1, 1000, 0] * 20 + [MAX_PAYLOAD, MAX_PAYLOAD + 1, 3 * MiB, 0, 1]
        await run_local(3, _pass_round, sizes, config=subject.config(max_unread=MiB))

    @pytest.mark.parametrize("sender", [1, 0], ids=["dialer", "acceptor"])
    @timed
    async def test_messages_arrive_though_only_one_rank_sends(
        self, subject: Subject, sender: int
    ) -> None:
        assert await one_way(subject.config(), sender), "the messages are not what was sent"

    @timed
    async def test_messages_arrive_when_the_core_encrypts_them(self, subject: Subject) -> None:
        """As it does between hosts. The link then carries frames with short heads of their own."""
        if subject.traits.same_host or subject.traits.encrypted:
            pytest.skip("the core never encrypts its links")
        await run_local(2, _pass_round, [1, MiB, 0], config=subject.config(encrypt=True))

    @timed
    async def test_a_rank_that_stands_still_has_not_failed(self, subject: Subject) -> None:
        message = random.Random(0).randbytes(4 * MiB)
        with _reserve_address() as address:
            peer = subject.start_peer("rank", 1, rendezvous=address)
            config = subject.config(0, rendezvous=address, unreachable_timeout=1)
            async with open_world(config, on_failure="manual") as comm:
                peer.send_signal(signal.SIGSTOP)
                try:
                    async with trio.open_nursery() as nursery:
                        nursery.start_soon(comm.send, message, 1)
                        await trio.sleep(LATE)
                        peer.send_signal(signal.SIGCONT)
                    require_same(await comm.recv(1), message, "the echo is wrong")
                except* PeerFailed as failed:
                    raise AssertionError(
                        f"a rank that only computed was given up: {failed.exceptions[0]}"
                    ) from failed
                finally:
                    peer.kill()

    @timed
    async def test_a_send_that_waits_can_be_cancelled_and_the_link_goes_on(
        self, subject: Subject
    ) -> None:
        cancelled = trio.Event()

        async def main(comm: Communicator) -> None:
            if comm.rank == 0:
                with trio.move_on_after(QUIET) as waiting:
                    await comm.send(bytes(2 * MiB), 1)
                assert waiting.cancelled_caught, "a send beyond `max_unread` did not wait"
                cancelled.set()
            await cancelled.wait()
            await _pass_round(comm, [1, 2 * MiB])

        await run_local(2, main, config=subject.config(max_unread=MiB))

    @pytest.mark.parametrize("culprit", [1, 0], ids=["dialer", "acceptor"])
    @timed
    async def test_an_error_reaches_the_other_rank(self, subject: Subject, culprit: int) -> None:
        heard: list[Exception] = []

        async def main(comm: Communicator) -> None:
            await _pass_round(comm, [1])
            if comm.rank == culprit:
                await comm.recv(1 - culprit)
                raise LookupError("last words")
            await comm.send("ready", culprit)
            try:
                await comm.recv(culprit)
            except (RemoteError, PeerFailed) as error:
                heard.append(error)

        with pytest.raises(LookupError):
            await run_local(2, main, config=subject.config(), on_failure="manual")
        assert [type(error) for error in heard] == [RemoteError], f"the other rank got {heard}"

    @timed
    async def test_a_killed_rank_has_failed(self, subject: Subject) -> None:
        # Without a lifeline, only its silence may give it away.
        settings = {} if subject.traits.lifeline else {"stall_timeout": 3}
        with _reserve_address() as address:
            peer = subject.start_peer("rank", 1, rendezvous=address, **settings)
            killed = False
            with pytest.raises(PeerFailed) as failure:
                async with open_world(subject.config(0, rendezvous=address, **settings)) as comm:
                    message = random.Random(0).randbytes(MiB)
                    require_same(await comm.sendrecv(message, 1, 1), message, "the echo is wrong")
                    peer.kill()
                    killed = True
                    await comm.recv(1)
        assert killed, f"the peer failed before it was killed: {failure.value}"
        assert failure.value.ranks == (1,)

    @timed
    async def test_no_descriptor_is_left_open(self, subject: Subject) -> None:
        async def use() -> None:
            await run_local(2, _pass_round, [1, MAX_PAYLOAD], config=subject.config())
            async with subject.open_pair() as pair:
                await pair.links()
                for side in pair.sides:
                    side.scope.cancel()

        await use()  # A library may open something once, and keep it.
        opened = NewDescriptors()
        await use()
        assert not opened.names(), f"these are still open: {', '.join(opened.names())}"
