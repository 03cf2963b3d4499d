"""A sleep for time limits, so that a rank whose own loop was blocked does not blame its peers."""

import trio


async def sleep_awake(seconds: float, steps: int) -> None:
    """Sleep in equal steps. However long the loop is blocked, that counts as one of them."""
    for _ in range(steps):
        await trio.sleep(seconds / steps)
