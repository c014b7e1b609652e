"""What hloflow does, as plain functions that use neither Prefect nor Dask, in four sub-layers."""
