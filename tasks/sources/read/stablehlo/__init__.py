"""StableHLO exports, in any of their files and containers."""
