"""Read: any source becomes a `Model`, without loading its weights."""
