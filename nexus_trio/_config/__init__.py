"""Settings and their parsers, the detection of other launchers, and the registry of transports."""
