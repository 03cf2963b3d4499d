"""``python -m nexus_trio`` is the ``nexus-trio`` command."""

from ._cli.main import main

main(prog_name="nexus-trio")
