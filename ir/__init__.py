"""StableHLO itself: scan, lift, cut, canonicalise and serialise. The one home of MLIR."""
