"""Reference: the expected values, computed by the source's own framework."""
