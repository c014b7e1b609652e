"""A StableHLO module as its own reference, on stock XLA."""
