"""The steps of a conversion, from a `Model` to a published bundle."""
