"""Holding a running bundle to reference values."""
