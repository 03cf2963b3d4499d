"""Serves a listener so that no stranger can keep a rank out."""

import logging
from collections.abc import Awaitable, Callable
from typing import Any

import trio

from .._channel import Channel
from .._errors import AuthError, summarize, ungrouped
from .._fork import close_on_fork
from .._transport import Traits
from .auth import Credentials

HANDSHAKE_TIME = 30
MAX_HANDSHAKES = 512

logger = logging.getLogger("nexus_trio")


async def serve_authenticated(
    listener: trio.abc.Listener[Any],
    traits: Traits,
    credentials: Credentials,
    handler: Callable[[Channel], Awaitable[None]],
) -> None:
    """Call `handler` for everyone who connects and holds the key. The rest harm nothing."""
    handshakes: dict[trio.CancelScope, None] = {}  # The oldest is first.
    crowded = False

    async def limit(scope: trio.CancelScope) -> None:
        # In steps, so that time in which our own loop was blocked counts once.
        for _ in range(HANDSHAKE_TIME):
            await trio.sleep(1)
        logger.warning("refused a connection: no handshake within %d s", HANDSHAKE_TIME)
        scope.cancel()

    @trio.lowlevel.enable_ki_protection
    async def attend(stream: trio.abc.Stream, scope: trio.CancelScope) -> None:
        try:
            with ungrouped(), scope:
                async with stream:
                    async with trio.open_nursery() as timer:
                        timer.start_soon(limit, scope)
                        channel = await credentials.authenticate(stream, traits, dialed=False)
                        handshakes.pop(scope, None)
                        timer.cancel_scope.cancel()
                    await handler(channel)
        except AuthError as error:
            logger.warning("refused a connection: %s", error)
        except Exception:
            logger.debug("dropped a connection", exc_info=True)
        finally:
            handshakes.pop(scope, None)

    close_on_fork(listener)
    async with trio.open_nursery() as nursery:
        pause = 0.05
        while True:
            try:
                stream = await listener.accept()
            except Exception as error:  # Out of descriptors, say. Those we have must go on.
                logger.warning("cannot accept a connection: %s", summarize(error))
                await trio.sleep(pause := 2 * pause)
                continue
            pause = 0.05
            if len(handshakes) >= MAX_HANDSHAKES:
                # A rank needs milliseconds, so the oldest is the least likely to be one.
                del handshakes[oldest := next(iter(handshakes))]
                oldest.cancel()
                if not crowded:
                    logger.warning(
                        "over %d handshakes at once: dropping the oldest", MAX_HANDSHAKES
                    )
                crowded = True
            handshakes[scope := trio.CancelScope()] = None
            nursery.start_soon(attend, stream, scope)
