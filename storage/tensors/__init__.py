"""Lazy tensors and their encodings."""
