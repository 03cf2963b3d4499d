"""The built-in transports. They are plugins like any other: the core finds them by entry point."""
