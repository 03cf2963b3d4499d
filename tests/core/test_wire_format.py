"""docs/wire-format.md is true."""

import hashlib
import hmac
import re

import trio
from trio.testing import memory_stream_pair

from nexus_trio import Traits
from nexus_trio._channel import read_exactly
from nexus_trio._engine.frames import Kind
from nexus_trio._security.auth import WIRE_VERSION, Credentials
from support import KEY, ROOT

PAGE = (ROOT / "docs" / "wire-format.md").read_text()


def test_the_page_has_the_version_and_the_right_numbers_for_frames():
    assert f"wire version **{WIRE_VERSION}**" in PAGE
    listed = re.findall(r"^\| (\d+) \| `([A-Z_]+)` \|", PAGE, re.MULTILINE)
    assert listed
    assert listed == [(str(kind.value), kind.name) for kind in Kind][: len(listed)]


async def test_a_dialer_that_follows_the_page_is_accepted():
    near, far = memory_stream_pair()
    acceptor = Credentials(KEY, "the job", encrypt=False, machine="the machine")
    start, nonce = b"nexus-trio" + WIRE_VERSION.to_bytes(2, "little"), b"n" * 32
    job = hashlib.sha256(b"jobthe job").digest()[:16]
    async with trio.open_nursery() as nursery:
        nursery.start_soon(lambda: acceptor.authenticate(far, Traits(), dialed=False))
        await near.send_all(ours := start + nonce + job + acceptor.token + bytes(16) + b"\0")
        theirs = await read_exactly(near, 93)
        machine = hashlib.sha256(nonce + b"the machine").digest()[:16]
        assert (theirs[:12], theirs[44:]) == (start, job + acceptor.token + machine + b"\0")
        await near.send_all(hmac.digest(KEY.encode(), b"dialer" + ours + theirs, "sha256"))
        proof = await read_exactly(near, 32)
    assert proof == hmac.digest(KEY.encode(), b"acceptor" + ours + theirs, "sha256")
