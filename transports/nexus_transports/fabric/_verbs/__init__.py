"""The back end for InfiniBand and RoCE v2, on libibverbs.

fabric      `VerbsFabric`: the settings, and the choice of a port for each link
ports       finds the ports that are up, and their GIDs, in sysfs
memlock     the limit on pinned memory
endpoint    two reliable-connected queue pairs. Only this module imports `ibverbs`
"""

from .fabric import VerbsFabric, load_verbs

__all__ = ["VerbsFabric", "load_verbs"]
