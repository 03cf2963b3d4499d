"""The commands for a job that is running."""
