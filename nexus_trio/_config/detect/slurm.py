"""Slurm's srun."""

import itertools
import os
import re
from collections.abc import Iterator

from ..._addresses import LOOPBACK
from .ancestors import search_ancestors
from .placement import Fact, Placement
from .variables import Variables, are_set, raw

# The batch script, salloc's shell and the like have step ids from -16 to -1. Before 26.05, Slurm
# writes them as unsigned 32-bit numbers.
_FIRST_SPECIAL_STEP = 2**32 - 16

# Ranks try the rendezvous's addresses 0.25 s apart, so this many hosts with four ports each fit the
# default `unreachable_timeout`, after which they start again.
_MOST_HOSTS_TO_TRY = 8


def srun() -> Placement | None:
    # A batch script has SLURM_PROCID and SLURM_NTASKS too, though it is one process.
    if not are_set("SLURM_STEP_ID", "SLURM_STEP_NUM_TASKS") or raw("SLURM_STEP_ID")[0] == "-":
        return None
    read = Variables("Slurm")
    if (step := read.number("SLURM_STEP_ID").value) >= _FIRST_SPECIAL_STEP:
        return None
    # The step as its daemon names it: "batch", "0", or "0+1" for a part of a heterogeneous one.
    title = search_ancestors(r"\d+ slurmstepd: \[\d+\.([\w+]+)") or ""
    if title == "batch":  # It was submitted from inside a step, and has that step's variables.
        return None
    return Placement(
        launcher=read.launcher,
        rank=read.number("SLURM_PROCID"),
        size=read.number("SLURM_STEP_NUM_TASKS"),
        local_rank=read.number("SLURM_LOCALID"),
        job=Fact(f"Slurm {read.text('SLURM_JOB_ID').value}.{step}", "SLURM_JOB_ID, SLURM_STEP_ID"),
        first_host=_host_of_task_0(read, heterogeneous="+" in title),
    )


def _host_of_task_0(read: Variables, *, heterogeneous: bool) -> Fact[str]:
    """It is the first of the step's nodes, unless Slurm has sorted them by name."""
    if (count := read.number("SLURM_STEP_NUM_NODES")).value == 1:
        return Fact(LOOPBACK, count.source)
    nodelist = read.text("SLURM_STEP_NODELIST")
    nodes = list(_expand(nodelist.value))
    candidates = _first_of_each_component(nodes)
    candidates += nodes if heterogeneous or raw("SLURM_DISTRIBUTION") == "arbitrary" else nodes[:1]
    return Fact(",".join(list(dict.fromkeys(candidates))[:_MOST_HOSTS_TO_TRY]), nodelist.source)


def _first_of_each_component(nodes: list[str]) -> list[str]:
    """Of a step's nodes, the first in each component of a heterogeneous job.

    Task 0 is in the lowest component that the step uses, and no variable says which those are.
    """
    firsts, in_step = [], set(nodes)
    for component in itertools.count():
        # Where srun has made the allocation itself, it may set only the older name.
        names = (f"SLURM_JOB_NODELIST_{kind}_GROUP_{component}" for kind in ("HET", "PACK"))
        if not (nodelist := next(filter(None, map(os.environ.get, names)), None)):
            break
        firsts += [node for node in _expand(nodelist) if node in in_step][:1]
    return firsts


def _expand(nodelist: str) -> Iterator[str]:
    """The names in a list such as "rack[1-2]node[07-12,15],login", in its order."""
    for pattern in re.findall(r"(?:\[[^\]]*\]|[^,])+", nodelist):
        # The pieces alternate between plain text and what stood in brackets.
        pieces = re.split(r"\[([0-9]+(?:[-,][0-9]+)*)\]", pattern)
        choices = [_numbers(piece) if i % 2 else [piece] for i, piece in enumerate(pieces)]
        yield from map("".join, itertools.product(*choices))


def _numbers(ranges: str) -> list[str]:
    """Those in "07-09,15", with their leading zeros."""
    ends = (each.split("-") for each in ranges.split(","))
    return [
        str(number).zfill(len(end[0]))
        for end in ends
        for number in range(int(end[0]), int(end[-1]) + 1)
    ]
