"""The arithmetic of the policies in `_policy.py`: what ranks average, and how."""
