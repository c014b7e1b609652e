"""What the rest of `tasks` shares: a job, a model, their files, and child processes."""
