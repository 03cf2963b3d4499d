"""The variables that a launcher gives its processes."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from .._addresses import split_address, split_scheme
from .._config.settings import PREFIX, Config, shift_ports
from .._errors import ConfigError
from .layout import Layout
from .threads import thread_pool_sizes


def environments(
    config: Config, layout: Layout, size: int, rendezvous: str, key: str, store_port: int
) -> list[dict[str, str]]:
    """One for each slot of this host, without our variable for its rank.

    `size` is that with which the job has begun. `store_port` is host 0's `reserved_store_port`.
    """
    per_host = len(layout.own_slots)
    shared = {"PYTHONUNBUFFERED": "1"} | os.environ | thread_pool_sizes(per_host)
    shared.pop(f"{PREFIX}RANK", None)
    if os.isatty(2):  # The ranks write to pipes, and so cannot tell.
        shared["NEXUS_LAUNCHER_ON_TERMINAL"] = "1"
    store = split_address(split_scheme(rendezvous.split(",")[0])[1])[0], store_port
    settings = {
        "rendezvous": rendezvous,
        "job": config.job or "",
        "size": size,
        "detect": 0,  # Or a replacement would take its rank from a launcher above this one.
        "key": key,
        "topology": config.topology,
        "transports": ",".join(map(str, config.transports)),
    }
    return [
        shared
        | _variables(settings | own_addresses(config, local_rank))
        | _as_torchrun(config, layout, local_rank, store)
        for local_rank in range(per_host)
    ]


def _as_torchrun(
    config: Config, layout: Layout, local_rank: int, store: tuple[str, int]
) -> dict[str, str]:
    """Without these, a script for torch.distributed would run as so many jobs of one rank."""
    rank, size = layout.own_slots[local_rank], layout.size
    host, port = store
    variables = {
        "RANK": rank,
        "WORLD_SIZE": size,
        "LOCAL_RANK": local_rank,
        "LOCAL_WORLD_SIZE": len(layout.own_slots),
        "GROUP_RANK": layout.host,
        "GROUP_WORLD_SIZE": len(layout.counts),
        "ROLE_NAME": "default",
        "ROLE_RANK": rank,
        "ROLE_WORLD_SIZE": size,
        "MASTER_ADDR": host,
        "MASTER_PORT": port,
        "TORCHELASTIC_RUN_ID": config.job or "none",
        "TORCHELASTIC_RESTART_COUNT": 0,
        "TORCHELASTIC_MAX_RESTARTS": 0,
        "TORCHELASTIC_USE_AGENT_STORE": False,  # Rank 0 opens the store.
    }
    return {name: str(value) for name, value in variables.items()}


@contextmanager
def reserved_store_port() -> Iterator[int]:
    """For PyTorch's store. Nothing listens there unless a script opens one."""
    if (given := os.environ.get("MASTER_PORT", "").strip()) and "RANK" not in os.environ:
        if not (given.isdecimal() and 0 < int(given) < 2**16):
            raise ConfigError(f"MASTER_PORT must be a number from 1 to 65535, but is {given!r}")
        yield int(given)  # It is the user's, and not that of a launcher above this one.
        return
    with reserved_port() as port:
        yield port


@contextmanager
def reserved_port() -> Iterator[int]:
    """The kernel gives it to nobody else, but a listener may ask for it."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("", 0))
        yield holder.getsockname()[1]


def own_addresses(config: Config, local_rank: int) -> dict[str, Any]:
    """`listen` and `advertise` for one process. The launcher comes after its ranks."""
    given = {"listen": config.listen, "advertise": config.advertise}
    return {name: shift_ports(value, local_rank) for name, value in given.items() if value}


def _variables(settings: dict[str, Any]) -> dict[str, str]:
    return {PREFIX + name.upper(): str(value) for name, value in settings.items()}
