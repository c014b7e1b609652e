"""From a graph of ATen ops to StableHLO, through a table of rules written in jax.lax."""
