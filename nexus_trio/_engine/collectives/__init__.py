"""Pairs collective calls across ranks, and carries their chunks."""
