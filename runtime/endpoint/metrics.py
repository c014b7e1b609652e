"""The endpoint's figures, for Prometheus."""

from __future__ import annotations

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    generate_latest,
)

from hloflow.runtime.endpoint.following import Following

_SECONDS = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


class Metrics:
    def __init__(self, following: Following) -> None:
        self._following, self._registry = following, (own := CollectorRegistry())
        ProcessCollector(registry=own)
        self.requests = Counter("hloflow_requests", "By HTTP status.", ["status"], registry=own)
        self.tokens = Counter(
            "hloflow_tokens", "By kind: prompt, cached or completion.", ["kind"], registry=own
        )
        self.seconds = Histogram(
            "hloflow_request_seconds", "To a request's end.", buckets=_SECONDS, registry=own
        )
        self.first_token = Histogram(
            "hloflow_first_token_seconds", "To its first token.", buckets=_SECONDS, registry=own
        )
        self._texts = Gauge("hloflow_texts", "Running or waiting.", ["state"], registry=own)
        self._bundle = Gauge("hloflow_bundle", "The one that answers.", ["name"], registry=own)
        self._behind = Gauge("hloflow_behind", "1 if the name's bundle is refused.", registry=own)

    def shown(self) -> bytes:
        served = self._following.served
        self._texts.labels("running").set(served.engine.running)
        self._texts.labels("waiting").set(len(served.engine.waiting))
        self._bundle.clear()
        self._bundle.labels(served.name).set(1)
        self._behind.set(self._following.problem is not None)
        return generate_latest(self._registry)
