"""The launcher behind ``nexus-trio run`` and `launch`."""
