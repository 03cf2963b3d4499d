"""``nexus-trio bench``."""
