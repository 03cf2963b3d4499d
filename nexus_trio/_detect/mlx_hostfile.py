"""The file that ``MLX_HOSTFILE`` names: JSON, with a list of ``ip:port`` for each rank."""

import json
from pathlib import Path

from .._addresses import split_address
from .._errors import ConfigError

_EXAMPLE = '[["10.0.0.1:5000"], ["10.0.0.2:5000"]]'


def read_hostfile(path: str) -> list[tuple[str, int]]:
    """The first address of each rank. For a single rank, ``mlx.launch`` writes an empty file."""
    try:
        data = Path(path).read_bytes()
        entries = json.loads(data) if data.strip() else []
        if not isinstance(entries, list):
            raise ValueError("it does not hold a list")
        return [_first_address(rank, entry) for rank, entry in enumerate(entries)]
    except (OSError, RecursionError, ValueError) as error:
        raise ConfigError(
            f"MLX_HOSTFILE = {path!r} cannot be used: {error}. Expected JSON with the addresses "
            f"of each rank, such as {_EXAMPLE}."
        ) from None


def _first_address(rank: int, entry: object) -> tuple[str, int]:
    address = entry[0] if isinstance(entry, list) and entry else entry
    try:
        if isinstance(address, str):
            return split_address(address.strip())
    except ValueError:
        pass
    raise ValueError(f"rank {rank} has {json.dumps(entry):.80} in place of a list of ip:port")
