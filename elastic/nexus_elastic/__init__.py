"""The layer for membership, recovery and training. It has no public names."""

__all__: list[str] = []
