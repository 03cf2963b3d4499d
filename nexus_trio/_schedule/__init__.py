"""Collectives as data, and the two runners of that data.

An algorithm builds a *schedule*: the list of steps that one rank takes. It never looks at the
values, so the schedule is built once and cached.

steps.py        The steps, and the regions of memory that they name
reduction.py    The arithmetic of a `Reduce` step
interpreter.py  Runs a schedule on any `Call`, and lets the executor take the steps that it can
buffers.py      Reads and writes regions of arrays of any layout, for the interpreter
program.py      Encodes a schedule for the executor
executor.c      Runs steps on links that are written in C (link.h), without the GIL
adapter.c       Gives a link that is written in Python that form
kernels.c       The arithmetic in C, for both runners
"""
