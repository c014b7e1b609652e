"""What every floor above shares: a job, a model, their files, and the processes that work."""
