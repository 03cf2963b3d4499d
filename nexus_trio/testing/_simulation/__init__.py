"""A whole job in one thread: real engines over a simulated network, on a simulated clock."""
