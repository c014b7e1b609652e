"""Quantise: choosing the codes and scales that take the place of weights."""
