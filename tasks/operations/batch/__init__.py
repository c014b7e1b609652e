"""Batch: the jobs that a file asks for, and which of them need any work."""
