"""The variables that a launcher gives its processes."""

import os
from typing import Any

from .._config.settings import PREFIX, Config, shift_ports
from .threads import thread_pool_sizes


def environments(config: Config, per_host: int, rendezvous: str, key: str) -> list[dict[str, str]]:
    """One for each slot of this host, without a rank. The size in `config` counts hosts."""
    assert config.size is not None
    shared = {"PYTHONUNBUFFERED": "1"} | os.environ | thread_pool_sizes(per_host)
    shared.pop(f"{PREFIX}RANK", None)
    if os.isatty(2):  # The ranks write to pipes, and so cannot tell.
        shared["NEXUS_LAUNCHER_ON_TERMINAL"] = "1"
    settings = {
        "rendezvous": rendezvous,
        "job": config.job or "",
        "size": config.size * per_host,
        "detect": 0,  # Or a replacement would take its rank from a launcher above this one.
        "key": key,
        "transports": ",".join(map(str, config.transports)),
    }
    return [
        shared | _variables(settings | own_addresses(config, local_rank))
        for local_rank in range(per_host)
    ]


def own_addresses(config: Config, local_rank: int) -> dict[str, Any]:
    """`listen` and `advertise` for one process. The launcher comes after its ranks."""
    given = {"listen": config.listen, "advertise": config.advertise}
    return {name: shift_ports(value, local_rank) for name, value in given.items() if value}


def _variables(settings: dict[str, Any]) -> dict[str, str]:
    return {PREFIX + name.upper(): str(value) for name, value in settings.items()}
