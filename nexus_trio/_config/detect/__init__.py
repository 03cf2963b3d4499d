"""Finds out, from what another launcher has left in the environment, where this process belongs."""

from .launchers import detect_launcher
from .placement import Fact, Placement, rendezvous_for

__all__ = ["Fact", "Placement", "detect_launcher", "rendezvous_for"]
