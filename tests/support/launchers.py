"""Where `make test` puts other projects' launchers. Each goes before a command."""

import sys
from pathlib import Path

import pytest

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--no-python"]
OPEN_MPI = [Path(sys.executable).with_name("mpiexec"), "--allow-run-as-root"]
MPICH = Path(sys.prefix, "mpich", "bin", "mpiexec")

needs_mpich = pytest.mark.skipif(not MPICH.exists(), reason="`make test` installs MPICH")
