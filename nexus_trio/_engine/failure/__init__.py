"""Finds out that a peer has exited, is unreachable or has stalled."""
