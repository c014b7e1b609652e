"""PyTorch sources: export with no weights loaded, and PyTorch itself as the reference."""
