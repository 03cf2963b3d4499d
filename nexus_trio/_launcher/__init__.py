"""The ``nexus-trio`` command, and the launcher behind ``nexus-trio run``."""
