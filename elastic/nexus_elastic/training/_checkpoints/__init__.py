"""Checkpoints, and how a run starts from one or passes the runs that are over."""
