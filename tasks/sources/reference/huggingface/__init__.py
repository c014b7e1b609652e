"""Runs transformers' own model on weights that stay in their files."""
