"""The engines of fixed and elastic worlds, which join the other parts, and their communicator."""
