"""Reference: what the source should give, by its own framework's word."""
