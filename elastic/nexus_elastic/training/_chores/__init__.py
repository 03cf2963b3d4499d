"""What the group does between two rounds: it measures the model, compares itself, and saves."""
