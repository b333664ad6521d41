"""Prometheus metrics, under vLLM's names and labels so that its dashboards work."""

from collections.abc import Iterator, Sequence
from typing import Any

import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from nybble.llm import LLM

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_SECONDS = [round(step * 10.0**power, 4) for power in range(-3, 3) for step in (1, 1.5, 2.5, 4, 6)]
_TOKENS = [step * 10**power for power in range(6) for step in (1, 2, 5)]
# The metric, its field of the engine's statistics, and its meaning.
_GAUGES = (
    ("num_requests_running", "running", "Requests in the running batch."),
    ("num_requests_waiting", "waiting", "Requests that wait for their turn."),
    ("kv_cache_usage_perc", "cache_usage", "The share of the cache in use, from 0 to 1."),
    ("gpu_cache_usage_perc", "cache_usage", "The old name of kv_cache_usage_perc."),
)
_COUNTERS = (
    ("num_preemptions", "preemptions", "Requests paused for lack of cache."),
    ("prefix_cache_queries", "prefix_queried_tokens", "Tokens looked up in the prefix cache."),
    ("prefix_cache_hits", "prefix_hit_tokens", "Tokens found in the prefix cache."),
)


class _EngineCollector(Collector):
    def __init__(self, llm: LLM, labels: dict[str, str]) -> None:
        self._llm = llm
        self._labels = labels

    def collect(self) -> Iterator[Metric]:
        stats = self._llm.engine.stats()
        for family, rows in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
            for name, field, meaning in rows:
                metric = family(f"vllm:{name}", meaning, labels=list(self._labels))
                metric.add_metric(list(self._labels.values()), getattr(stats, field))
                yield metric


class Metrics:
    def __init__(self, llm: LLM, model_name: str) -> None:
        self._labels = {"model_name": model_name, "engine": "0"}
        self._registry = prometheus.CollectorRegistry()
        self._registry.register(_EngineCollector(llm, self._labels))
        settings = {"engine": 0, "kv_cache_size_tokens": llm.info["kv_cache_tokens"]}
        self._new(prometheus.Gauge, "cache_config_info", "The cache's settings.", settings).set(1)

        self.prompt_tokens = self._counter("prompt_tokens", "Tokens of prompts.")
        self.generation_tokens = self._counter("generation_tokens", "Tokens generated.")
        success = prometheus.Counter(
            "vllm:request_success",
            "Requests that have ended.",
            [*self._labels, "finished_reason"],
            registry=self._registry,
        )
        self.ended = {
            reason: success.labels(**self._labels, finished_reason=reason)
            for reason in ("stop", "length", "abort", "error")
        }

        self.first_token = self._seconds("time_to_first_token", "From arrival to the first token.")
        self.between_tokens = self._seconds("inter_token_latency", "From one token to the next.")
        self.latency = self._seconds("e2e_request_latency", "From arrival to the last token.")
        self.queue = self._seconds("request_queue_time", "Waiting for the first step.")
        self.prefill = self._seconds("request_prefill_time", "From there to the first token.")
        self.decode = self._seconds("request_decode_time", "From the first token to the last.")
        self.per_token = self._seconds("request_time_per_output_token", "Mean time of a token.")

        self.prompt_size = self._histogram("request_prompt_tokens", "Tokens of a prompt.")
        self.answer_size = self._histogram("request_generation_tokens", "Tokens of an answer.")
        self.longest_answer = self._histogram(
            "request_max_num_generation_tokens", "Tokens of a request's longest answer."
        )
        self.step_size = self._histogram("iteration_tokens_total", "Tokens computed in a step.")

    def render(self) -> bytes:
        return prometheus.generate_latest(self._registry)

    def _new(self, kind: Any, name: str, meaning: str, labels: dict[str, Any], **more: Any) -> Any:
        family = kind(f"vllm:{name}", meaning, list(labels), registry=self._registry, **more)
        return family.labels(**labels)

    def _counter(self, name: str, meaning: str) -> Any:
        return self._new(prometheus.Counter, name, meaning, self._labels)

    def _histogram(self, name: str, meaning: str, buckets: Sequence[float] = _TOKENS) -> Any:
        return self._new(prometheus.Histogram, name, meaning, self._labels, buckets=buckets)

    def _seconds(self, name: str, meaning: str) -> Any:
        return self._histogram(f"{name}_seconds", meaning, _SECONDS)
