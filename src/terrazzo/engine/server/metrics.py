"""Prometheus metrics, in a registry of the server's own."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

if TYPE_CHECKING:
    from terrazzo.engine.engine import Engine

_SECONDS = [scale * 10.0**power for power in range(-3, 3) for scale in (1, 2.5, 5)]
# By the fields of the engine's `Stats`.
_GAUGES = {
    "running": ("sequences_running", "Sequences that hold KV cache."),
    "waiting": ("sequences_waiting", "Sequences in the queue."),
    "kv_cache_usage": ("kv_cache_usage_ratio", "The share of the KV cache that running sequences hold."),
    "kv_cache_bytes": ("kv_cache_bytes", "The size of the KV cache."),
}
_COUNTERS = {
    "steps": "Steps of the model.",
    "prompt_tokens": "Tokens of prompts.",
    "cached_tokens": "Tokens of prompts that were found in the prefix cache.",
    "generated_tokens": "New tokens.",
    "preemptions": "Sequences that gave their KV cache up, to be recomputed.",
}


class Metrics(Collector):
    def __init__(self, engine: "Engine") -> None:
        self._engine, self.registry = engine, CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)
        self.responses = Counter(
            "terrazzo_responses", "Responses; 499 is a hang-up.", ["route", "status"], registry=self.registry
        )
        self.first_token = self._histogram("time_to_first_token", "From a request to a choice's first token.")
        self.next_token = self._histogram("inter_token_latency", "From one token of a choice to the next.")
        self.duration = self._histogram("request_duration", "From a request to its last token.")

    def collect(self) -> Iterator[Metric]:
        stats = self._engine.stats()
        for field, (name, meaning) in _GAUGES.items():
            yield GaugeMetricFamily(f"terrazzo_{name}", meaning, getattr(stats, field))
        for field, meaning in _COUNTERS.items():
            yield CounterMetricFamily(f"terrazzo_{field}", meaning, getattr(stats, field))

    def _histogram(self, name: str, meaning: str) -> Histogram:
        return Histogram(f"terrazzo_{name}_seconds", meaning, buckets=_SECONDS, registry=self.registry)
