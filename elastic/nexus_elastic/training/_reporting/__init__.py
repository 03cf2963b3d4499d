"""What a run tells its user: progress, metrics and a timeline."""
