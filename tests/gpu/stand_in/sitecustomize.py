"""With this folder on PYTHONPATH, a process has a stand-in for the CUDA driver and for CuPy."""

import sys

import stand_in_driver

sys.modules["nexus_transports.cuda_ipc._driver"] = stand_in_driver
