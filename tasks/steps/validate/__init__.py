"""Validate: what was written, read back from the bundle, against the source's own numbers."""
