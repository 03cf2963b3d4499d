"""A second back end for the tests, which unlike the emulated one reaches other processes.

Each message is a memfd passed over a Unix socket. Each posted receive sends the peer a credit.
"""

import os
import secrets
import socket
from collections import deque
from contextlib import suppress

import trio

from nexus_transports.fabric import Completion


class SocketEndpoint:
    def __init__(self):
        self.destination = f"\0nexus-trio-test-{secrets.token_hex(8)}".encode()
        self._listener, self._out = (
            socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) for _ in range(2)
        )
        self._listener.bind(self.destination)
        self._listener.listen()
        self._in = None
        self._frames, self._sends, self._receives = [], deque(), deque()
        self._credits, self._done, self._peer_gone = 0, [], False
        self._sleep = trio.CancelScope()

    def connect(self, destination):
        self._out.connect(destination)

    def register(self, frame):
        self._frames.append(frame)
        return len(self._frames) - 1

    def post_send(self, work_id, key, size):
        self._sends.append((work_id, self._frames[key][:size]))
        self._transmit()

    def post_receive(self, work_id, key):
        self._receives.append((work_id, self._frames[key]))
        with suppress(ConnectionError):
            self._out.send(b"c")

    def _transmit(self):
        while self._sends and self._credits:
            self._credits -= 1
            work_id, data = self._sends.popleft()
            with open(os.memfd_create("message"), "wb", 0) as file, suppress(ConnectionError):
                file.write(data)
                socket.send_fds(self._out, [b"m"], [file.fileno()])
            self._done.append(Completion(work_id, len(data)))
            self._sleep.cancel()

    def _incoming(self):
        if self._in is None:  # Both ends have connected before either polls.
            self._in = self._listener.accept()[0]
            self._in.setblocking(False)
        return self._in

    def poll(self):
        with suppress(BlockingIOError):
            while not self._peer_gone:
                kind, descriptors, *_ = socket.recv_fds(self._incoming(), 1, 1)
                self._peer_gone = not kind
                self._credits += kind == b"c"
                for descriptor in descriptors:
                    work_id, frame = self._receives.popleft()
                    self._done.append(Completion(work_id, os.preadv(descriptor, [frame], 0)))
                    os.close(descriptor)
        self._transmit()
        done, self._done = self._done, []
        return done

    async def wait(self):
        with trio.CancelScope() as self._sleep:
            if self._done:
                await trio.lowlevel.checkpoint()
            elif self._peer_gone:
                await trio.sleep_forever()
            else:
                await trio.lowlevel.wait_readable(self._incoming())

    def close(self):
        for each in filter(None, (self._listener, self._out, self._in)):
            each.close()


class SocketFabric:
    def open(self, device, rank, peer):
        return SocketEndpoint()


fabric = SocketFabric()
