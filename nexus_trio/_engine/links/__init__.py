"""Moves frames to one peer and back: the links that the core provides, and their driver."""
