"""Worlds that go on while ranks die, join and leave."""

from ._blocking import BlockingElasticWorld, open_blocking_elastic_world
from ._change import Change
from ._pool import Executor, Pool, open_pool, open_pool_client
from ._rebuild import rebuild_excluding
from ._world import ElasticWorld, open_elastic_world

__all__ = [
    "BlockingElasticWorld",
    "Change",
    "ElasticWorld",
    "Executor",
    "Pool",
    "open_blocking_elastic_world",
    "open_elastic_world",
    "open_pool",
    "open_pool_client",
    "rebuild_excluding",
]
