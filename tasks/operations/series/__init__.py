"""A folder of bundles as a whole: what is there, its names, and what may go."""
