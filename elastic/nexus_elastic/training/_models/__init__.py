"""Adapters for the program's model, optimizer and scheduler."""
