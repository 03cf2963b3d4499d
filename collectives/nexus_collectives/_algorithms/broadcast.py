"""The schedule of `broadcast`."""

from typing import Any

import numpy as np

from nexus_trio._internal import Region, Schedule
from nexus_trio.lowlevel import Network

from .cache import cached
from .team import Team
from .trees import report_up, stream_down, tree_for


@cached
def broadcast_schedule(
    network: Network, rank: int, root: int, length: int, dtype: np.dtype[Any], roll_call: bool
) -> Schedule:
    """On one array. With a `roll_call`, the ranks first report up the tree that they are there."""
    region = Region(0, 0, length, dtype)
    team = Team.of_all(network, rank)
    node = tree_for(region.nbytes, team, root)
    reports, stream = list(report_up(node)) * roll_call, list(stream_down(node, region))
    if team.size == 2 and rank == root:
        # The first chunk need not wait for the report: its receiver has nobody else to hear from.
        return Schedule([stream[0], *reports, *stream[1:]])
    return Schedule([*reports, *stream])
