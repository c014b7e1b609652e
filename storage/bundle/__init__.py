"""A bundle's folder, and the stores that hold its weights."""
