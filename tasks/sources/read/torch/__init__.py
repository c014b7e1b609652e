"""From a `torch.nn.Module` with no weights loaded to StableHLO."""
