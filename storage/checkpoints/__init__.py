"""Checkpoints as their frameworks write them, read without those frameworks."""
