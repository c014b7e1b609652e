# Deployments for the work pool that kubernetes/runner.yaml serves. The code is in the image.
# From this folder: prefect deploy --all
name: hloflow

pull:
  - prefect.deployments.steps.set_working_directory:
      directory: /tmp

definitions:
  pool: &pool
    name: hloflow
  cluster: &cluster
    scheduler: tls://scheduler:8786

deployments:
  - name: cluster
    entrypoint: hloflow.flows.conversion.convert
    work_pool: *pool
    parameters:
      options: *cluster

  - name: cluster
    entrypoint: hloflow.flows.batching.batch
    work_pool: *pool
    parameters:
      jobs: s3://hloflow/jobs.toml
      overrides: *cluster
    concurrency_limit:
      limit: 1
      collision_strategy: CANCEL_NEW
    schedules:
      - cron: "0 2 * * *"
        timezone: UTC

  - name: cluster
    entrypoint: hloflow.flows.validation.validate
    work_pool: *pool
    parameters: *cluster
