"""Runs PyTorch scripts as their users do: with no variable and no import of ours."""

import inspect
import textwrap

from support.processes import finish

_PRELUDE = """\
import os, signal, sys, time
from datetime import timedelta
import torch
import torch.distributed as dist

rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])

def init(backend="nexus", seconds=60):
    dist.init_process_group(backend, os.environ["STORE"], timedelta(seconds=seconds), size, rank)

def raised(action, *args, **options):
    try:
        action(*args, **options)
    except Exception as error:
        return error
    raise AssertionError(f"{action} did not raise")
"""

ENV = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}


def start_ranks(processes, size, function, *args, store=None, under=None, envs=None, **options):
    """Each runs the source of `function`, which sees `_PRELUDE`. `under` and `envs` are by rank."""
    path = processes.folder / f"{function.__name__}{len(list(processes.folder.iterdir()))}.py"
    source = textwrap.dedent(inspect.getsource(function))
    path.write_text(f"{_PRELUDE}\n{source}\n{function.__name__}(*{args})\n")
    shared = ENV | {"WORLD_SIZE": str(size), "STORE": store or f"file://{path}.store"}
    return [
        processes.start(
            path,
            env=shared | {"RANK": str(rank)} | (envs[rank] if envs else {}),
            under=under[rank] if under else (),
            **options,
        )
        for rank in range(size)
    ]


def run_ranks(*args, **options):
    return [finish(each) for each in start_ranks(*args, **options)]


def check_ranks(*args, **options):
    """Run ranks that must all end well."""
    results = run_ranks(*args, **options)
    assert not any(each.returncode for each in results), "\n".join(r.stderr for r in results)
    return results
