"""The heads of the frames that engines exchange.

Every head starts with the same fields: a kind, the context (which communicator), a tag and a
number. What follows them depends on the kind.
"""

import enum
import struct

HEAD = struct.Struct("<BQqQ")

# Follows the head of a MESSAGE or OFFER: the sizes of the arrays and of the envelope, and the
# layout's fit.
OUTLINE = struct.Struct("<QQ16s")

TAG_COUNT = struct.Struct("<qQ")  # The payload of a RENUMBER is a run of these.

Frame = tuple[bytes, memoryview]  # Its head and its payload.

NO_PAYLOAD = memoryview(b"")


class Kind(enum.IntEnum):
    # Messages. The number is the message's id, which is unique for its sender.
    MESSAGE = 1  # One begins, on credit. The payload is its whole body, or else empty.
    OFFER = 2  # One begins, but its body waits for a receive or for credit.
    ACCEPT = 3  # To the sender of an offer: a receive is posted.
    CHARGE = 4  # From the sender of an offer: credit has come, and the body follows on it.
    BODY = 5  # The next piece of one.
    WITHDRAW = 6  # Its send was cancelled.
    CREDIT = 7  # This many bytes (the number) have been read.

    # Collectives. The number is the sender's count of calls on the context and tag.
    CHUNK = 8  # Data. The call's signature follows the head.
    PROBE = 9  # "I am waiting for you in this call." The signature follows the head.
    WINDOW = 10  # One step of the call's window has been read.
    ABORT = 11  # The call has failed. The payload is the cause.
    INQUIRE = 12  # "Have you entered this call?"
    REPORT = 13  # The answer, with the same number: a byte for yes or no, and what it is doing.

    # The world.
    HEARTBEAT = 14  # What the rank is doing follows the head.
    LEAVE = 15  # The rank has left its block. If elastic: this epoch (the number), with the cause.

    # Remote tasks. The number is the call's id, which is unique for its caller.
    CALL = 16  # The handler's name follows the head.
    CANCEL = 17
    ENDED = 18  # The payload is the error, if there is one.

    # Relays. In the first two, the context and the tag are the ids of the two ends.
    RELAYED = 19  # A frame, whose head follows this one. The number is its count.
    READ = 20  # This many frames (the number) have been read.
    LOST = 21  # The member with this id (the number) has failed. The payload is the cause.

    # Elastic worlds.
    ROSTER = 22  # This epoch (the number) has begun. The payload names its members.
    LINKED = 23  # The sender's engine has taken this link on. Frames that were relayed come first.
    APPLY = 24  # The sender asks to join. The payload is its `RankInfo`.
    CONTROL = 25  # A message of the agreement on membership.

    # Device links.
    SLOTS = 26  # The sender has GPU memory for the receiver to write to. The payload says where.
    PLACED = 27  # A frame, whose head follows. Its payload (the number is its size) is in a slot.
    FREED = 28  # A copy out of this slot (the number) is queued.

    # So that what is no longer in use can be forgotten.
    CLOSED = 29  # The sender has closed this communicator.
    RENUMBER = 30  # On each of some tags, the sender has ended so many calls, and counts from 0.

    # Never sent. A link has found that the chunk just read was a loan, which had been taken back.
    REVOKED = 31


def head(kind: Kind, context: int = 0, tag: int = 0, number: int = 0) -> bytes:
    return HEAD.pack(kind, context, tag, number)
