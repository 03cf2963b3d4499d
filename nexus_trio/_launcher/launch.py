"""`launch`: a job of several processes as a function call. Each rank runs `launched`."""

import importlib.util
import os
import signal
import sys
import tempfile
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import attrs
import numpy as np
import trio

from .._addresses import LOOPBACK
from .._arguments import world_size
from .._arrays.values import decode_value, encode_value
from .._config.registry import load_transports
from .._config.settings import Config, resolve_config
from .._errors import PeerFailed, RemoteError
from .._ungrouped import ungrouped
from .functions import pack_function
from .job import Job
from .layout import Layout


def launch(
    n: int, function: str | Callable[..., Awaitable[Any]], *args: Any, config: Config | None = None
) -> list[Any]:
    """Run ``await function(comm, *args)`` in `n` new processes, and return the results by rank.

    This blocks, and works from a notebook or any thread. Ctrl-C ends the processes. If one raises,
    this raises `RemoteError` with its traceback; if one is killed, `PeerFailed`.

    Args:
        function: An async function, which may be from a notebook's cell. It takes along the globals
            that it uses, and the registered types. Or ``"module:name"``. Modules are imported with
            this process's `sys.path`.
        args: Anything that can be a message. So are the results.
        config: Its transports must be given by name. Where it says how ranks meet, it is ignored.
    """
    n = world_size(n)
    if isinstance(function, str):
        _check_name(name := function)
    else:
        name = getattr(function, "__name__", type(function).__name__)
    program = function if isinstance(function, str) else pack_function(function)
    config = attrs.evolve(
        resolve_config(config), size=1, rank=0, listen=LOOPBACK, advertise=LOOPBACK
    )
    if not all(isinstance(each, str) for each in config.transports):
        raise TypeError("a class cannot be passed to other processes: give transports by name")
    load_transports(config)

    with tempfile.TemporaryDirectory(prefix="nexus-trio-") as folder:
        settings = attrs.asdict(config, filter=lambda field, value: field.name in _SETTINGS)
        search_path = [os.path.abspath(entry) for entry in sys.path]
        request = [search_path, program, settings, encode_value(args)]
        encode_value(request).tofile(Path(folder, "request"))
        command = [sys.executable, "-P", "-m", f"{__package__}.launched", folder]
        job = Job(command, config, Layout((n,)), minimum=n, grace=None, prefix=True)
        _run_in_thread(job)
        if (failure := job.failure) is not None:
            message = f"launch of {name} failed, first on {failure.text}"
            if failure.code < 0:
                raise PeerFailed(message, ranks=[failure.rank])
            if last_lines := b"".join(failure.last_lines).decode(errors="replace").rstrip():
                message += f":\n\n{last_lines}"
            raise RemoteError(message, rank=failure.rank)
        return [_result(Path(folder, str(rank))) for rank in range(n)]


_SETTINGS = (
    "encrypt",
    "paths",
    "monitor",
    "topology",
    "timeout",
    "unreachable_timeout",
    "stall_timeout",
    "max_unread",
)


def _check_name(function: str) -> None:
    module, _, name = function.partition(":")
    if not all(part.isidentifier() for part in [*module.split("."), *name.split(".")]):
        raise ValueError(f"function must look like 'module:name', but is {function!r}")
    package = module.partition(".")[0]
    if package == "__main__" or not (package in sys.modules or importlib.util.find_spec(package)):
        raise ValueError(f"other processes cannot import {module!r}: pass the function itself")


def _run_in_thread(job: Job) -> None:
    """The caller's thread may have an event loop of its own, and must stay free for Ctrl-C."""
    reader, writer = os.pipe()

    async def run() -> None:
        async with trio.lowlevel.FdStream(reader) as pipe:
            with ungrouped():
                await job.run(data[0] async for data in pipe)

    with open(writer, "wb", buffering=0) as signals, ThreadPoolExecutor(1) as thread:
        running = thread.submit(trio.run, run)
        try:
            running.result()
        except BaseException:
            if not running.done():
                signals.write(bytes([signal.SIGINT]))
            raise


def _result(path: Path) -> Any:
    """A rank that has called ``sys.exit(0)`` has none."""
    return decode_value(np.fromfile(path, np.uint8)) if path.exists() else None
