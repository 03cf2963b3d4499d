"""Takes back what an attempt at a step has changed, so that the next starts as the first did.

A step's function can change the program's memory in three ways:

    writes     through a collective or a receive. Each reports an array before it writes to it,
               and the array is copied then
    snapshot   directly, in its arguments or the state. These are copied as the attempt begins
    reach      directly, in an array that it finds by name and hands to a collective afterwards

Large arrays would make a snapshot too costly, so each gets a `guard` instead, and to change it
raises. A `journal` holds all four for one attempt.

Copies are put back in place and latest first, so the oldest copy of any byte is the one that stays.
"""

from .journal import Journal, Rollback

__all__ = ["Journal", "Rollback"]
