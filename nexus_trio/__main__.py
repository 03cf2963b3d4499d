"""``python -m nexus_trio`` is the ``nexus-trio`` command."""

from ._launcher.cli import main

main(prog_name="nexus-trio")
