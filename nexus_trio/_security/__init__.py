"""Who may take part in a job, and what protects its traffic."""
