"""The Dask cluster: starting or reaching it, and running tasks on its workers."""
