"""From a source to a `Model`, and the reference that runs the same source independently."""
