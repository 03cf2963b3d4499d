"""Keeps what a run has ended with, for a replacement that comes when it is over.

A replacement starts the script from the top. To reach the run that is going on, it must get past
the earlier ones, and with their true results, since the script may use them. So a rank leaves each
with its launcher, in a file that has no name and ends with the launcher.
"""

import os
import socket
import tempfile
from contextlib import closing, suppress
from typing import Any

import msgspec
import numpy as np
import trio

from .._arrays.values import decode_value, pack, stage_value
from .._config.settings import Config, resolve_config
from .._site import is_simulated
from .._witness import MAX_KEPT, RESPAWNS, Keep, Recall, connect_to_launcher
from .runs import history_of

_encode = msgspec.msgpack.encode


def keeps_results() -> bool:
    return bool(os.environ.get(RESPAWNS)) and not is_simulated()


async def keep_result(config: Config | None, value: Any) -> None:
    """Of this process's latest run. If it cannot be kept, a replacement will raise."""

    def keep(data: memoryview) -> None:
        with suppress(OSError), closing(connect_to_launcher()) as launcher:
            with tempfile.TemporaryFile() as file:
                file.write(data)
                file.flush()
                socket.send_fds(launcher, [_encode(Keep(name))], [file.fileno()])
            launcher.recv(1)  # It has it.

    name = _name(config)
    if pack([value]).size <= MAX_KEPT:
        await trio.to_thread.run_sync(keep, (await stage_value(value)).data)


async def recall_result(config: Config | None) -> Any:
    """Of the run for which this process has just come too late, or None."""

    def recall() -> Any:
        with suppress(OSError), closing(connect_to_launcher()) as launcher:
            launcher.send(_encode(Recall(name)))
            for descriptor in socket.recv_fds(launcher, 1, 1)[1]:
                # Replacements share the file's position, so each opens it anew.
                with open(descriptor), open(f"/proc/self/fd/{descriptor}", "rb") as file:
                    return decode_value(np.fromfile(file, np.uint8))
        return None

    name = _name(config)
    return await trio.to_thread.run_sync(recall) if keeps_results() else None


def _name(config: Config | None) -> str:
    config = resolve_config(config)
    return f"{config.rendezvous} {config.job} {history_of(config).next_run - 1}"
