"""What hloflow does, as plain functions that know no Prefect or Dask, in four floors."""
