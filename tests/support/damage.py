"""Seeded damage to bytes, for the tests of parsers."""

import random

# Extreme lengths, and the MessagePack markers that announce one.
NASTY = [b"\0" * 4, b"\xff" * 4, b"\xff" * 8, b"\xff\xff\xff\x7f", b"\x91" * 2000, b"\x1b[2J"]
NASTY += [bytes([marker]) + b"\x7f\xff\xff\xff" for marker in (0xC6, 0xC9, 0xDB, 0xDD, 0xDF)]


def damage(sound, dice):
    """Never returns `sound` itself, unless that is empty."""
    data = bytearray(sound)
    while data and data == sound:
        at, nasty = dice.randrange(len(data)), dice.choice(NASTY)
        match dice.randrange(7):
            case 0:
                del data[at:]
            case 1:
                del data[at : at + dice.randrange(1, 9)]
            case 2:
                data[at:at] = nasty
            case 3:
                data[at : at + len(nasty)] = nasty
            case 4:
                data[at] = dice.randrange(256)
            case _:
                data[at] ^= 1 << dice.randrange(8)
    return bytes(data)


def variants(sound, count=1500):
    """Every truncation of `sound`, and then seeded damage."""
    yield from (sound[:size] for size in range(len(sound)))
    dice = random.Random(0)
    yield from (damage(sound, dice) for _ in range(count))
