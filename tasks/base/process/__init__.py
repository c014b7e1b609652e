"""What a worker process needs around a step: a child, memory, progress and shutdown."""
