"""MLX's ``mlx.launch``. Each back end has variables of its own, and that for MPI runs mpirun."""

import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from ..._addresses import LOOPBACK, split_address
from ..._errors import ConfigError
from .ancestors import search_ancestors
from .placement import Fact, Placement
from .variables import Variables, are_set, raw

T = TypeVar("T")

_READ = Variables("MLX")
_EXAMPLES = {
    "MLX_HOSTFILE": '[["10.0.0.1:5000"], ["10.0.0.2:5000"]]',
    "MLX_IBV_DEVICES": '[[null, "rdma_en2"], ["rdma_en2", null]]',
}


def mlx_launch() -> Placement | None:
    if not are_set("MLX_RANK"):
        return None
    rank = _READ.number("MLX_RANK")
    if are_set("MLX_HOSTFILE"):
        return _ring(rank)
    return _jaccl(rank) if are_set("MLX_IBV_DEVICES") else _nccl(rank)


def _ring(rank: Fact[int]) -> Placement:
    addresses = _read_entries("MLX_HOSTFILE", _first_address)  # Their ports are for MLX's own ring.
    hosts = [host for host, _ in addresses] or [LOOPBACK]
    *before, mine = hosts[: rank.value + 1]
    digest = hashlib.sha256(repr(addresses).encode()).hexdigest()
    return Placement(
        launcher=_READ.launcher,
        rank=rank,
        size=Fact(len(hosts), "MLX_HOSTFILE"),
        local_rank=Fact(before.count(mine), "MLX_HOSTFILE"),
        job=_local_job(*hosts) or Fact(f"MLX {digest[:16]}", "MLX_HOSTFILE"),
        first_host=Fact(hosts[0], "MLX_HOSTFILE"),
    )


def _nccl(rank: Fact[int]) -> Placement:
    """The default on a CUDA build. The launcher gives each rank the GPU of its local rank."""
    gpu = "CUDA_VISIBLE_DEVICES"
    return Placement(
        launcher=_READ.launcher,
        rank=rank,
        size=_READ.number_if_set("MLX_WORLD_SIZE"),
        local_rank=Fact(int(raw(gpu)), gpu) if raw(gpu).isdecimal() else None,
        job=_local_job(raw("NCCL_HOST_IP")) or _READ.job_if_set("NCCL_PORT"),
        first_host=_READ.host_if_set("NCCL_HOST_IP"),
    )


def _jaccl(rank: Fact[int]) -> Placement:
    """RDMA between Macs. The file has a row of devices for each rank."""
    rows = _read_entries("MLX_IBV_DEVICES", lambda rank, row: row)
    coordinator = _READ.text("MLX_JACCL_COORDINATOR")
    return Placement(
        launcher=_READ.launcher,
        rank=rank,
        size=Fact(len(rows), "MLX_IBV_DEVICES"),
        job=_READ.job_if_set(coordinator.source),
        first_host=Fact(coordinator.value.rpartition(":")[0].strip("[]"), coordinator.source),
    )


def _local_job(*hosts: str) -> Fact[str] | None:
    """Every `mlx.launch -n N` sets the same variables, so the launcher's pid tells them apart."""
    pid = set(hosts) == {LOOPBACK} and search_ancestors(r"(\d+) (?:\S+ )?\S*mlx\.launch ")
    return Fact(f"MLX {pid}", "the pid of mlx.launch") if pid else None


def _read_entries(variable: str, convert: Callable[[int, object], T]) -> list[T]:
    """Read a JSON list with an entry for each rank. For a single rank the file may be empty."""
    path = raw(variable)
    try:
        data = Path(path).read_bytes()
        entries = json.loads(data) if data.strip() else []
        if not isinstance(entries, list):
            raise ValueError("it does not hold a list")
        return [convert(rank, entry) for rank, entry in enumerate(entries)]
    except (OSError, RecursionError, ValueError) as error:
        raise ConfigError(
            f"{variable} = {path!r} cannot be used: {error}. Expected JSON with an entry for each "
            f"rank, such as {_EXAMPLES[variable]}."
        ) from None


def _first_address(rank: int, entry: object) -> tuple[str, int]:
    address = entry[0] if isinstance(entry, list) and entry else entry
    try:
        if isinstance(address, str):
            return split_address(address.strip())
    except ValueError:
        pass
    raise ValueError(f"rank {rank} has {json.dumps(entry):.80} in place of a list of ip:port")
