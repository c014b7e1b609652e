"""StableHLO itself: scan, lift, cut, canonicalise and serialise. Only this layer uses MLIR."""
