"""DEST while a job writes to it."""
