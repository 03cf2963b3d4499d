"""What tests in several folders share. A helper with one user is beside that user."""

import time
from pathlib import Path

import trio

ROOT = Path(__file__).parents[2]
KEY = "a key for the tests, and nothing else"
MiB = 2**20


def wait_until(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"not true after {seconds} s"
        time.sleep(0.01)


async def until(condition):
    while not condition():  # noqa: ASYNC110
        await trio.sleep(0.002)
