"""Hugging Face checkpoints, exported with no weights loaded."""
