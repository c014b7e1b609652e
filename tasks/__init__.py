"""The steps of a job, one sub-package each, as plain functions that know no Prefect or Dask."""
