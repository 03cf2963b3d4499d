"""Worlds that go on while ranks die, join and leave."""

from ._change import Change
from ._rebuild import rebuild_excluding
from ._world import ElasticWorld, open_elastic_world

__all__ = ["Change", "ElasticWorld", "open_elastic_world", "rebuild_excluding"]
