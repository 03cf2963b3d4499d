"""Tries one transport, in a process of its own: a plugin may crash, hang or print."""

import os
import subprocess
import sys
from typing import Literal

import msgspec
import trio

from ..._addresses import LOOPBACK
from ..._communicator import Communicator
from ..._config.installed import installed_transports
from ..._config.registry import explain, load_transport
from ..._config.settings import PREFIX, Config
from ..._engine.worlds.group import as_group
from ..._errors import ConfigError, TransportUnavailable
from ..._launcher.processes import describe_exit
from ..._local import run_local
from .trials import TRIALS


class Finding(msgspec.Struct, frozen=True):
    """`unavailable` is routine, as for a transport whose hardware is not fitted."""

    verdict: Literal["works", "unavailable", "misconfigured", "broken"]
    reason: str = ""


async def probe(name: str, seconds: float) -> Finding:
    async def kill(process: trio.Process) -> None:
        process.kill()

    with trio.move_on_after(seconds):
        result = await trio.run_process(
            [sys.executable, "-P", "-m", __name__, name, str(seconds)],
            env={key: value for key, value in os.environ.items() if key != f"{PREFIX}KEY"},
            stdin=subprocess.DEVNULL,
            capture_stdout=True,
            capture_stderr=True,
            check=False,
            deliver_cancel=kill,
        )
        if result.returncode == 0 and result.stdout:
            return msgspec.json.decode(result.stdout, type=Finding)
        last_lines = result.stderr.decode(errors="replace").strip().splitlines()[-1:]
        ending = f"its self-test {describe_exit(result.returncode)}"
        return Finding("broken", ": ".join([ending, *last_lines]))
    return Finding("broken", f"its self-test had not ended after {seconds:g} s")


async def _examine(name: str, seconds: float) -> Finding:
    config = Config(transports=(name,), size=2, rank=0, listen=LOOPBACK)
    try:
        transport = load_transport(config, name, installed_transports())
    except TransportUnavailable as error:
        return Finding("unavailable", explain(error))
    except ConfigError as error:
        return Finding("misconfigured", explain(error))
    except Exception as error:
        return Finding("broken", explain(error))
    try:
        if transport.traits.device:
            return (await run_local(2, _share_slots, config=Config(transports=(name, "tcp"))))[0]
        finding = await run_trials(config, seconds)
        if finding.verdict == "works" and hasattr(transport, "describe"):
            return Finding("works", transport.describe())
        return finding
    except Exception as error:
        return Finding("broken", f"its self-test failed: {explain(error)}")


async def run_trials(config: Config, seconds: float) -> Finding:
    seconds /= 3  # So that a trial which hangs can be named before this process is ended.
    for situation, trial in TRIALS.items():
        with trio.move_on_after(seconds) as waiting:
            if not await trial(config):
                return Finding("broken", f"it delivers wrong bytes when {situation}")
        if waiting.cancelled_caught:
            return Finding("broken", f"data had not arrived after {seconds:.3g} s when {situation}")
    return Finding("works")


async def _share_slots(comm: Communicator) -> Finding:
    """It takes an array library to make and check bytes on a GPU, so no data is moved."""
    peer = 1 - comm.rank
    channel = as_group(comm).peers[peer].gpu_channel
    if channel is None:
        return Finding("broken", "its self-test could not open a link")
    try:
        handles, reason = await channel.link.export(0), ""
    except OSError as error:
        handles, reason = b"", f"GPU 0 cannot be used: {error}"
    theirs = await comm.sendrecv(handles, peer, peer)
    if not (handles and theirs):
        return Finding("unavailable", reason or "GPU 0 is out of memory")
    await channel.link.attach(theirs, 0)
    return Finding("works") if channel.link.writable() else Finding("broken", "it has no room")


if __name__ == "__main__":
    with open(os.dup(1), "wb") as report:
        os.dup2(2, 1)
        report.write(msgspec.json.encode(trio.run(_examine, sys.argv[1], float(sys.argv[2]))))
