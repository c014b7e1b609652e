"""Models that come as Python objects: from a factory, or from a `torch.export` archive."""
