"""The transports on which tests run, one of them a stream plugin."""

import functools
import glob
import secrets
import socket
import sys
from contextlib import asynccontextmanager
from importlib.metadata import entry_points

import trio

import nexus_trio
from nexus_trio._config import installed


class UnixTransport:
    """A whole third-party plugin, of the kind that only gives streams."""

    api_version = 1
    traits = nexus_trio.Traits(same_host=True)

    def __init__(self, config):
        pass

    @asynccontextmanager
    async def listen(self, host):
        address = f"nexus-trio-test-{secrets.token_hex(8)}"
        with trio.socket.socket(socket.AF_UNIX) as sock:
            await sock.bind(f"\0{address}".encode())
            sock.listen()
            yield address, trio.SocketListener(sock)

    @asynccontextmanager
    async def connect(self, address):
        async with await trio.open_unix_socket(f"\0{address}") as stream:
            yield stream


# quic has no lifeline, so it takes one from tcp. transports/quic/test_worlds.py has it alone.
TRANSPORTS = {"shm": ["shm"], "tcp": ["tcp"], "quic": ["quic", "tcp"], "stream": [UnixTransport]}
# For tests that move many megabytes. shm lends its own memory to the reader, and the other three
# all cut frames out of a stream of bytes, so one of them stands for the rest.
SHM_AND_TCP = ["shm", "tcp"]


def config_for(transport, **settings):
    return nexus_trio.Config(transports=TRANSPORTS[transport], **settings)


def scan_for_plugins_once():
    """Or each of thousands of ranks would read the entry points of every installed package."""
    usual = set(sys.path)
    scan = functools.cache(lambda group: entry_points(group=group))

    def entry_points_from_cache(group):
        has_more = any(glob.glob("*-info", root_dir=each) for each in set(sys.path) - usual)
        return entry_points(group=group) if has_more else scan(group)

    installed.entry_points = entry_points_from_cache
    installed.installed_transports()
