"""Python imports this first in each process that has this folder on its PYTHONPATH.

The tests start thousands of processes, which do little but import. Left to itself, the garbage
collector would take a fifth of their time, partly as they exit.
"""

import atexit
import gc
import os
import sys

gc.set_threshold(50_000)
atexit.register(gc.freeze)

if os.environ.get("TEST_GPU") == "stand-in":
    import stand_in_driver

    sys.modules["nexus_transports.cuda_ipc._driver"] = stand_in_driver
