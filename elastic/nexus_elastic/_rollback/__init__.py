"""Takes back what an attempt at a step has changed, so that the next starts as the first did.

A step's function can change the program's memory in three ways:

    writes     through a collective or a receive. Each reports an array before it writes to it,
               and the array is copied then
    snapshot   directly, in its arguments or the state. These are `saved` as the attempt begins
    reach      directly, in an array or a model that it finds by name

To copy every array would be too costly, so some get a `guard` instead, which only notices a change.
What `others` among the program's tasks change meanwhile must stay, so it is made in the copies too.
A `journal` holds all this for one attempt.

Copies are put back in place and latest first, so the oldest copy of any byte is the one that stays.
"""

from .journal import Journal, Rollback

__all__ = ["Journal", "Rollback"]
