"""One end of a connection, as two reliable-connected queue pairs on one completion queue.

The first carries the messages. A device would send a message again and again until it met a
receive, so none is posted without a *credit*. The second pair carries those: empty messages whose
immediate data is the number of receives that their sender has ever posted.
"""

import ctypes
import errno
import functools
import os
import secrets
from collections import deque
from contextlib import ExitStack, closing
from typing import Any, NamedTuple, TypeVar

import ibverbs
import msgspec
import numpy as np
import trio
from ibverbs import QPAttrMask, QPState, SendFlags, WROpcode

from nexus_trio import TransportUnavailable
from nexus_trio._internal import on_fork

from .._pipe import DEPTH
from .._protocols import Completion
from .memlock import ADVICE, check_room
from .ports import Port

T = TypeVar("T")

_TIMEOUT = 18  # 4.096 µs * 2**18 is 1.07 s for each try. NCCL has 18 to 20, and UCX 1 s.
_RETRIES = 6  # Soft-RoCE takes 7 to mean for ever.
_RNR_TIMER = 12  # 0.64 ms. With credits, a receiver is never "not ready".
_HOP_LIMIT = 255  # RoCE v2 is routed. The binding's default of 1 would end at the first router.
_IMMEDIATE = 2**32
_QUEUE = 2 * DEPTH  # A credit takes a message to earn, so no more than DEPTH are ever on their way.

_open_endpoints: set["VerbsEndpoint"] = set()


class _Destination(NamedTuple):
    kind: str
    lid: int
    gid: bytes
    mtu: int
    first_packet: int  # Its sequence number is random, so that a stale packet is not taken.
    pairs: tuple[int, int]


def visible_devices() -> set[str]:
    # Before Linux 5.12, a fork would otherwise leave the device with the child's copy of a page.
    # The binding lacks `ibv_fork_init`, which libibverbs calls at this point if this is set.
    os.environ.setdefault("RDMAV_FORK_SAFE", "1")
    try:
        return {each.name for each in ibverbs.get_device_list()}
    except (OSError, RuntimeError) as error:
        raise TransportUnavailable(f"libibverbs cannot list the devices: {error}") from error


@functools.cache
def _protection_domain(device: str, pid: int) -> Any:
    """One for each process: a forked child must not use its parent's."""
    context = next(each for each in ibverbs.get_device_list() if each.name == device).open()
    return _never_collect(context.alloc_pd())


def _never_collect(value: T) -> T:
    """The binding destroys what is collected, which in a forked child is still its parent's."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    return value


class VerbsEndpoint:
    """An `Endpoint`, for a pipe that posts `DEPTH` receives before the other end sends."""

    def __init__(self, port: Port) -> None:
        check_room(len(_open_endpoints) + 1)
        self._port = port
        self._domain = _protection_domain(port.device, os.getpid())
        context = self._domain.context
        with ExitStack() as stack:
            self._channel = stack.enter_context(closing(context.create_comp_channel()))
            self._queue = stack.enter_context(closing(context.create_cq(4 * _QUEUE, self._channel)))
            self._regions: list[tuple[Any, memoryview]] = []
            stack.callback(self._deregister)  # Only once no queue pair can write to them.
            self._data, self._credits = (self._create_pair(stack) for _ in range(2))
            attributes = context.query_port(port.number)
            self._resources = stack.pop_all()
        self._own = _Destination(
            port.kind,
            attributes.lid,
            port.gid.packed,
            attributes.active_mtu,
            secrets.randbits(24),
            (self._data.qp_num, self._credits.qp_num),
        )
        self.destination = msgspec.msgpack.encode(self._own)
        self._held: deque[Any] = deque()  # Sends that wait for a credit.
        self._sent, self._allowed = 0, DEPTH
        self._posted, self._promised, self._arrived = 0, DEPTH, 0
        self._ready: list[Completion] = []  # What `wait` has taken from the queue.
        self._has_reached_peer = False
        self._failure: str | None = None
        _open_endpoints.add(self)
        on_fork(self, _abandon)

    def _create_pair(self, stack: ExitStack) -> Any:
        sizes = {"max_send_wr": _QUEUE, "max_recv_wr": _QUEUE, "max_send_sge": 1, "max_recv_sge": 1}
        wanted = ibverbs.QPInitAttr(send_cq=self._queue, recv_cq=self._queue, **sizes)
        pair = stack.enter_context(closing(self._domain.create_qp(wanted)))
        pair.to_init(self._port.number, access=0)  # The peer can neither read nor write memory.
        return pair

    def connect(self, destination: bytes) -> None:
        own, port = self._own, self._port
        peer = msgspec.msgpack.decode(destination, type=_Destination)
        if (own.kind, _is_ipv4(own.gid)) != (peer.kind, _is_ipv4(peer.gid)):
            raise ConnectionError(
                f"this end has {port}, and the other a port or an address of another kind. Choose "
                "with NEXUS_TRIO_FABRIC_DEVICE and NEXUS_TRIO_FABRIC_GID_INDEX"
            )
        self._credits.post_recv([ibverbs.RecvWR() for _ in range(_QUEUE)])
        # Within its subnet, whose prefix begins each GID, InfiniBand goes by the LID alone.
        is_global = not (port.is_infiniband and peer.lid and own.gid[:8] == peer.gid[:8])
        for pair, number in zip((self._data, self._credits), peer.pairs, strict=True):
            try:
                self._aim(pair, number, peer, is_global)
            except OSError as error:
                if is_global or error.errno != errno.EINVAL:
                    raise
                self._aim(pair, number, peer, True)  # A port with IBV_QPF_GRH_REQUIRED.
            pair.to_rts(own.first_packet, timeout=_TIMEOUT, retry_cnt=_RETRIES, rnr_retry=_RETRIES)

    def _aim(self, pair: Any, number: int, peer: _Destination, is_global: bool) -> None:
        route = ibverbs.AHAttr(
            dgid=peer.gid,
            sgid_index=self._port.gid_index,
            dlid=peer.lid,
            is_global=int(is_global),
            port_num=self._port.number,
            hop_limit=_HOP_LIMIT,
        )
        pair.modify(
            QPAttrMask.STATE
            | QPAttrMask.AV
            | QPAttrMask.PATH_MTU
            | QPAttrMask.DEST_QPN
            | QPAttrMask.RQ_PSN
            | QPAttrMask.MAX_DEST_RD_ATOMIC
            | QPAttrMask.MIN_RNR_TIMER,
            ah_attr=route,
            qp_state=QPState.RTR,
            path_mtu=min(self._own.mtu, peer.mtu),
            dest_qp_num=number,
            rq_psn=peer.first_packet,
            max_dest_rd_atomic=1,
            min_rnr_timer=_RNR_TIMER,
        )

    async def try_route(self) -> None:
        """Once both ends are connected. That has sent nothing, and so has proved nothing."""
        self._send_credits()
        while not self._has_reached_peer:
            await self.wait()
            self.poll()

    def register(self, frame: memoryview) -> int:
        address = np.frombuffer(frame, np.uint8).ctypes.data
        try:
            region = self._domain.reg_mr(address, len(frame), ibverbs.AccessFlags.LOCAL_WRITE)
        except OSError as error:
            advice = f". {ADVICE}" if error.errno in (errno.ENOMEM, errno.EPERM) else ""
            raise ConnectionError(f"memory cannot be registered: {error}{advice}") from error
        self._regions.append((region, frame))
        return len(self._regions) - 1

    def post_send(self, work_id: int, key: int, size: int) -> None:
        parts = [self._regions[key][0].sge(size)]
        self._held.append(ibverbs.SendWR(work_id, parts, WROpcode.SEND, SendFlags.SIGNALED))
        self._spend_credits()

    def post_receive(self, work_id: int, key: int) -> None:
        self._data.post_recv([ibverbs.RecvWR(work_id, [self._regions[key][0].sge()])])
        self._posted += 1
        self._give_credits()

    def _spend_credits(self) -> None:
        if count := min(len(self._held), self._allowed - self._sent):
            self._data.post_send([self._held.popleft() for _ in range(count)])
            self._sent += count

    def _give_credits(self) -> None:
        """Only once the peer is down to half of them, so that one message carries several."""
        if self._posted > self._promised and self._promised - self._arrived <= DEPTH // 2:
            self._send_credits()

    def _send_credits(self) -> None:
        self._promised = self._posted
        how = {"opcode": WROpcode.SEND_WITH_IMM, "send_flags": SendFlags.SIGNALED}
        self._credits.post_send([ibverbs.SendWR(imm_data=self._posted % _IMMEDIATE, **how)])

    def poll(self) -> list[Completion]:
        self._take_completions()
        ready, self._ready = self._ready, []
        if self._failure is not None and not ready:
            raise ConnectionError(f"{self._port} reports: {self._failure}")
        return ready

    def _take_completions(self) -> bool:
        """Return whether there were any, or a failure."""
        if self._failure is not None:
            return True
        for work in (works := self._queue.poll(4 * _QUEUE)):
            if not work.is_success:  # Most of its other fields are then undefined.
                self._failure = work.status_str
                return True
            is_receive = work.opcode == ibverbs.WCOpcode.RECV
            if work.qp_num == self._own.pairs[0]:
                self._ready.append(Completion(work.wr_id, work.byte_len))
                self._arrived += is_receive
            elif is_receive:
                self._credits.post_recv([ibverbs.RecvWR()])
                self._allowed += (work.imm_data - self._allowed) % _IMMEDIATE
            else:
                self._has_reached_peer = True
        self._spend_credits()
        self._give_credits()
        return bool(works)

    async def wait(self) -> None:
        # A request is good for one event, and only for completions that come after it.
        self._queue.req_notify()
        if self._take_completions() or self._ready:
            await trio.lowlevel.checkpoint()
            return
        await trio.lowlevel.wait_readable(self._channel.fd)
        self._channel.get_cq_event().ack_events(1)

    def close(self) -> None:
        if self in _open_endpoints:
            _open_endpoints.remove(self)
            self._held.clear()
            self._resources.close()

    def _deregister(self) -> None:
        while self._regions:
            self._regions.pop()[0].close()


def _is_ipv4(gid: bytes) -> bool:
    return gid.startswith(bytes(10) + b"\xff\xff")


def _abandon(endpoint: VerbsEndpoint) -> None:
    _open_endpoints.discard(_never_collect(endpoint))
