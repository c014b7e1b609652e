"""Publish: gather what the workers wrote, and write the manifest last."""
