"""The counts and times behind /metrics, in Prometheus' format."""

import time
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from pumice.server.errors import ApiError
from pumice.server.request import Finish, Piece
from pumice.server.table import Table

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_SECONDS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)
_TOKENS = {
    "prompt": "in prompts",
    "cached": "of prompts that came from the cache",
    "completion": "in answers",
}
_GAUGES = {
    "requests_running": "Requests that are being answered",
    "requests_waiting": "Requests that wait for their turn, or for their model to load",
    "model_loaded": "Whether the model is in memory",
}


class Metrics:
    """Its labels are served models' names and statuses, so no client can make them multiply."""

    def __init__(self, table: Table) -> None:
        self._table, self._registry = table, CollectorRegistry()
        ours: dict[str, Any] = {
            "namespace": "pumice",
            "registry": self._registry,
            "labelnames": ["model"],
        }
        self.requests = Counter(
            "requests",
            "Requests for a model, by status or as cancelled",
            ["model", "status"],
            "pumice",
            registry=self._registry,
        )
        self.tokens = {k: Counter(f"{k}_tokens", f"Tokens {v}", **ours) for k, v in _TOKENS.items()}
        self.first = Histogram(
            "first_token_seconds", "From a request to its first token", buckets=_SECONDS, **ours
        )
        self.whole = Histogram(
            "request_seconds", "From a request to its last token", buckets=_SECONDS, **ours
        )
        self._gauges = [Gauge(name, meaning, **ours) for name, meaning in _GAUGES.items()]

    def tally(self, model: str) -> "Tally":
        return Tally(self, model)

    def text(self) -> bytes:
        for served in self._table.rows:
            for gauge, value in zip(self._gauges, (*served.load, bool(served.worker)), strict=True):
                gauge.labels(served.card.name).set(value)
            for counter in self.tokens.values():
                counter.labels(served.card.name)
        return generate_latest(self._registry)


class Tally:
    """Counts one request, once."""

    def __init__(self, metrics: Metrics, model: str) -> None:
        self._metrics, self._model = metrics, model
        self._started = time.monotonic()
        self._has_begun = self._is_counted = False

    def see(self, event: Piece | Finish | ApiError) -> None:
        metrics, seconds = self._metrics, time.monotonic() - self._started
        if isinstance(event, ApiError):
            self.close(str(event.status))
        elif isinstance(event, Finish):
            metrics.whole.labels(self._model).observe(seconds)
            for kind, counter in metrics.tokens.items():
                counter.labels(self._model).inc(getattr(event, f"{kind}_tokens"))
            self.close("200")
        elif not self._has_begun:
            self._has_begun = True
            metrics.first.labels(self._model).observe(seconds)

    def close(self, status: str = "cancelled") -> None:
        if not self._is_counted:
            self._is_counted = True
            self._metrics.requests.labels(self._model, status).inc()
