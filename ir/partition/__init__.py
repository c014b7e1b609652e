"""Dividing a function into stages, pieces or single ops, and joining stages again."""
