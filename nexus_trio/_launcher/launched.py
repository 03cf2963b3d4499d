"""The program that `launch` runs for each rank."""

import pkgutil
import sys
from pathlib import Path

import numpy as np
import trio

from .._arrays.values import decode_value, encode_value
from .._config.settings import Config
from .._world import open_world
from .functions import unpack_function


async def main(folder: Path) -> None:
    sys.path[:], program, settings, encoded = decode_value(
        np.fromfile(folder / "request", np.uint8)
    )
    function = pkgutil.resolve_name(program) if type(program) is str else unpack_function(program)
    args = decode_value(encoded)  # Only now are their types registered.
    async with open_world(Config(**settings)) as comm:
        encode_value(await function(comm, *args)).tofile(folder / str(comm.rank))


if __name__ == "__main__":
    trio.run(main, Path(sys.argv[1]))
