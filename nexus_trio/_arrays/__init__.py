"""Arrays in host and GPU memory, and the values that messages carry."""
