"""Runs transformers' own model on weights that stay in their files.

Nothing here uses our reader's names, offsets or casts, so that no mistake can be on both sides.
"""
