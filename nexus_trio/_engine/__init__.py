"""The message engine: everything between a communicator and the links. See docs/architecture.md."""
