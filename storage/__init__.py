"""Stored bytes: local and remote files, lazy tensors, the weight stores and the cache."""
