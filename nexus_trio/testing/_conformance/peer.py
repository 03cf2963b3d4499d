"""The program of a process that a test stops or kills. Its request is a line of standard input.

It is run by its path, so that it needs pytest only if the transport's module does.
"""

import importlib
import importlib.util
import json
import operator
import os
import sys
import threading
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TextIO

import trio

from nexus_trio import Config, open_world
from nexus_trio._config.registry import load_transports
from nexus_trio.lowlevel import close_on_fork


async def echo(config: Config, report: TextIO, fork: bool = False) -> None:
    (transport,) = load_transports(config).values()
    assert config.listen is not None
    async with transport.listen(config.listen) as (address, listener):
        close_on_fork(listener)
        print(address, file=report, flush=True)
        async with await listener.accept() as stream:
            close_on_fork(stream)
            if fork and os.fork() == 0:
                _exit_with_the_test()
            async for data in stream:
                await stream.send_all(data)


async def fork_and_echo(config: Config, report: TextIO) -> None:
    await echo(config, report, fork=True)


async def rank(config: Config, report: TextIO) -> None:
    async with open_world(config) as comm:
        while True:
            await comm.send(await comm.recv(0), 0)


_ROLES: dict[str, Callable[[Config, TextIO], Awaitable[None]]] = {
    role.__name__: role for role in (echo, fork_and_echo, rank)
}


def _exit_with_the_test() -> None:
    os.read(0, 1)
    os._exit(0)


def _load(module_name: str, file: str, name: str) -> type:
    """pytest may have imported a test module under a name that leads nowhere, or elsewhere."""
    module = None
    with suppress(ImportError):
        module = importlib.import_module(module_name)
    if getattr(module, "__file__", None) != file:
        spec = importlib.util.spec_from_file_location(module_name, file)
        assert spec is not None and spec.loader is not None
        module = sys.modules[module_name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    plugin: type = operator.attrgetter(name)(module)
    return plugin


def main() -> None:
    request = json.loads(sys.stdin.readline())
    threading.Thread(target=_exit_with_the_test, daemon=True).start()
    with open(os.dup(1), "w") as report:
        os.dup2(2, 1)  # What the transport prints is not for the test to read.
        sys.path[:] = request["path"]
        wanted = request["transport"]
        transport = wanted if isinstance(wanted, str) else _load(*wanted)
        config = Config(transports=(transport,), **request["settings"])
        trio.run(_ROLES[request["role"]], config, report)


if __name__ == "__main__":
    main()
