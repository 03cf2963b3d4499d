"""``nexus-trio doctor``."""
