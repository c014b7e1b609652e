# One image for the Prefect server, the Dask scheduler, its workers and the driver, so that their
# versions agree. From the repository's root: docker build -f infra/Dockerfile -t hloflow .
FROM python:3.11-slim AS build
ARG EXTRAS=torch,s3,zarr,tpu,cuda,dashboard
COPY . /src
RUN python -m venv /opt/hloflow \
    && /opt/hloflow/bin/pip install --no-cache-dir --constraint /src/constraints.txt "/src[${EXTRAS}]"

FROM python:3.11-slim
COPY --from=build /opt/hloflow /opt/hloflow
RUN useradd --create-home --uid 10001 hloflow \
    && install -d -m 700 -o hloflow /keys
# The Prefect server unpacks its UI as it starts, by default into the read-only environment.
ENV PATH=/opt/hloflow/bin:$PATH \
    DO_NOT_TRACK=1 \
    PREFECT_SERVER_ANALYTICS_ENABLED=false \
    PREFECT_SERVER_UI_STATIC_DIRECTORY=/tmp/prefect-ui
USER 10001:10001
WORKDIR /home/hloflow
CMD ["hloflow", "--help"]
