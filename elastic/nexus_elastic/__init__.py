"""Worlds that go on while ranks die, join and leave."""

from ._blocking import BlockingElasticWorld, open_blocking_elastic_world
from ._change import Change
from ._rebuild import rebuild_excluding
from ._world import ElasticWorld, open_elastic_world

__all__ = [
    "BlockingElasticWorld",
    "Change",
    "ElasticWorld",
    "open_blocking_elastic_world",
    "open_elastic_world",
    "rebuild_excluding",
]
