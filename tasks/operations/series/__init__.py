"""A folder of bundles as a whole: listing it, its names, and pruning."""
