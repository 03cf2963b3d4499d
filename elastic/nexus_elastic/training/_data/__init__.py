"""Datasets, their batches, and which samples have yet to be committed."""
