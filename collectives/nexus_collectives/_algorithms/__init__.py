"""The algorithms: pure functions from a rank, a network and a shape to that rank's steps.

None of them waits, or sees a value. A function whose name ends in ``_schedule`` gives a whole,
cached `Schedule`, and its docstring says which arrays that is run on. The others yield steps, and
are put together with ``yield from``. Costs are per rank, for p ranks and n bytes.

Each keeps two rules of `Call`. It counts on no more than two chunks to a rank being under way, and
no collective ends on a rank before that has heard, directly or not, from all the others.
"""
