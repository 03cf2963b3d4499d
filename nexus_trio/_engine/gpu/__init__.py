"""Moves pieces of GPU arrays between ranks, and into the arrays that receive them."""
