# The runtime alone, as an endpoint. From the repository's root:
# docker build -f infra/endpoint.Dockerfile -t hloflow-endpoint .
FROM python:3.11-slim AS build
ARG EXTRAS=endpoint,sign,s3
COPY . /src
RUN python -m venv /opt/hloflow \
    && /opt/hloflow/bin/pip install --no-cache-dir --constraint /src/constraints.txt \
        "/src/distributions/runtime[${EXTRAS}]"

FROM python:3.11-slim
COPY --from=build /opt/hloflow /opt/hloflow
RUN useradd --create-home --uid 10001 hloflow
ENV PATH=/opt/hloflow/bin:$PATH
USER 10001:10001
WORKDIR /home/hloflow
EXPOSE 8000
# Give it the bundle and HLOFLOW_API_KEY. A container's own loopback can't be reached from outside.
ENTRYPOINT ["hloflow", "endpoint", "--host", "0.0.0.0"]
CMD ["--help"]
