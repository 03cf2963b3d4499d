"""Adapters for the program's model, optimizer, scheduler, random generators and other state."""
