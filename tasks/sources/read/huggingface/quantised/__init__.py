"""Quantised checkpoints. Each format is one file, and one line of `table`."""
