"""A context is the number in a frame that says which communicator the frame belongs to.

Its top bits are the epoch, so that one comparison tells a frame that has outlived its membership.
A world that is not elastic stays in epoch 0.
"""

import hashlib

REQUESTS, REPLIES = 1, 2  # Of remote calls, which belong to no epoch.

_HASH_BITS = 48
_EPOCHS = 1 << (64 - _HASH_BITS)


def world_context(epoch: int) -> int:
    return (epoch % _EPOCHS) << _HASH_BITS


def child_context(parent: int, identity: object) -> int:
    digest = hashlib.blake2b(repr((parent, identity)).encode(), digest_size=_HASH_BITS // 8)
    return parent >> _HASH_BITS << _HASH_BITS | int.from_bytes(digest.digest())


def is_before(context: int, epoch: int) -> bool:
    """No two ranks are ever half of all the epochs apart, so the count may wrap."""
    age = (epoch - (context >> _HASH_BITS)) % _EPOCHS
    return 0 < age < _EPOCHS // 2 and context not in (REQUESTS, REPLIES)
