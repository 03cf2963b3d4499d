"""Point-to-point messages, and the remote calls that are built on them."""
