# A whole service on one machine. It has no default password: docs/deploying.md makes the .env file.
# Ports are published on loopback, unless HLOFLOW_BIND names another address for Prefect and S3.
name: hloflow

x-hloflow: &hloflow
  image: hloflow
  pull_policy: build
  build:
    context: ..
    dockerfile: infra/Dockerfile
  init: true
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-keys: &keys
  AWS_ACCESS_KEY_ID: ${S3_ACCESS_KEY:?set it in infra/.env}
  AWS_SECRET_ACCESS_KEY: ${S3_SECRET_KEY:?set it in infra/.env}

x-store: &store
  <<: *keys
  AWS_ENDPOINT_URL: http://s3:8333
  AWS_DEFAULT_REGION: us-east-1
  HLOFLOW_CACHE_DIR: s3://hloflow/cache

# Prefect's password travels with each task, and whoever reaches Dask can run code on the workers.
x-tls: &tls
  DASK_DISTRIBUTED__COMM__REQUIRE_ENCRYPTION: "True"
  DASK_DISTRIBUTED__COMM__TLS__CA_FILE: /keys/tls.crt
  DASK_DISTRIBUTED__COMM__TLS__CLIENT__CERT: /keys/tls.crt
  DASK_DISTRIBUTED__COMM__TLS__CLIENT__KEY: /keys/tls.key
  DASK_DISTRIBUTED__COMM__TLS__SCHEDULER__CERT: /keys/tls.crt
  DASK_DISTRIBUTED__COMM__TLS__SCHEDULER__KEY: /keys/tls.key
  DASK_DISTRIBUTED__COMM__TLS__WORKER__CERT: /keys/tls.crt
  DASK_DISTRIBUTED__COMM__TLS__WORKER__KEY: /keys/tls.key

services:
  postgres:
    image: postgres:15
    restart: unless-stopped
    environment:
      POSTGRES_USER: prefect
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it in infra/.env}
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, prefect]
      interval: 5s
      retries: 24

  prefect:
    <<: *hloflow
    command: [prefect, server, start, --host, 0.0.0.0, --port, "4200"]
    environment:
      PREFECT_SERVER_DATABASE_CONNECTION_URL: postgresql+asyncpg://prefect:${POSTGRES_PASSWORD:?set it in infra/.env}@postgres/prefect
      PREFECT_SERVER_API_AUTH_STRING: admin:${PREFECT_PASSWORD:?set it in infra/.env}
      PREFECT_SERVER_API_CORS_ALLOWED_ORIGINS: http://127.0.0.1:4200
      PREFECT_SERVER_UI_API_URL: /api
      PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT: "false"
    ports: ["${HLOFLOW_BIND:-127.0.0.1}:4200:4200"]
    depends_on:
      postgres: {condition: service_healthy}
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:4200/api/health')"]
      interval: 5s
      retries: 60

  s3:
    image: chrislusf/seaweedfs:4.18
    restart: unless-stopped
    # Only the S3 port asks for keys, so the rest listen inside the container alone.
    command:
      - server
      - -dir=/data
      - -ip=127.0.0.1
      - -ip.bind=127.0.0.1
      - -master.telemetry=false
      - -master.volumeSizeLimitMB=4096
      - -volume.max=1000
      - -s3
      - -s3.ip.bind=0.0.0.0
      - -s3.port.iceberg=0
    environment: *keys
    ports: ["${HLOFLOW_BIND:-127.0.0.1}:8333:8333"]
    volumes: ["s3:/data"]

  bucket:
    <<: *hloflow
    restart: on-failure
    command: [python, -c, "import s3fs; s3fs.S3FileSystem().makedirs('hloflow', exist_ok=True)"]
    environment: *store
    depends_on: [s3]

  # It makes Dask's keys on the first start. To renew them, delete the volume.
  keys:
    <<: *hloflow
    restart: "no"
    command:
      - sh
      - -c
      - >-
        test -s /keys/tls.crt || openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256
        -nodes -days 3650 -subj /CN=hloflow -keyout /keys/tls.key -out /keys/tls.crt
    volumes: ["keys:/keys"]

  scheduler:
    <<: *hloflow
    command:
      [dask, scheduler, --protocol, tls, --host, 0.0.0.0, --port, "8786",
       --dashboard-address, "0.0.0.0:8787", --preload, hloflow.flows.dashboard]
    environment: *tls
    ports: ["127.0.0.1:8787:8787"]
    volumes: ["keys:/keys:ro"]
    depends_on:
      keys: {condition: service_completed_successfully}

  worker:
    <<: *hloflow
    # Dask would count mapped files against a limit of its own; hloflow plans by the container's.
    command:
      [dask, worker, "tls://scheduler:8786", --nthreads, "2", --memory-limit, "0",
       --no-dashboard, --preload, hloflow.flows.dashboard]
    environment:
      <<: [*store, *tls]
    volumes: ["keys:/keys:ro"]
    depends_on: [scheduler]
    deploy:
      replicas: ${HLOFLOW_WORKERS:-2}
      resources:
        limits:
          memory: ${HLOFLOW_WORKER_MEMORY:-8g}

  serve:
    <<: *hloflow
    command: [hloflow, serve, /jobs/jobs.toml, --scheduler, "tls://scheduler:8786"]
    environment:
      <<: [*store, *tls]
      PREFECT_API_URL: http://prefect:4200/api
      PREFECT_API_AUTH_STRING: admin:${PREFECT_PASSWORD:?set it in infra/.env}
      PREFECT_UI_URL: http://127.0.0.1:4200
      DASK_DISTRIBUTED__DASHBOARD__LINK: http://127.0.0.1:8787/status
    volumes: ["./jobs.toml:/jobs/jobs.toml:ro", "keys:/keys:ro"]
    depends_on:
      prefect: {condition: service_healthy}
      bucket: {condition: service_completed_successfully}
      worker: {condition: service_started}

volumes:
  keys:
  postgres:
  s3:
