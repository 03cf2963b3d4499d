"""The ``nexus-trio`` command and its subcommands."""
