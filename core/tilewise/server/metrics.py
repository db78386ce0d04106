"""Prometheus metrics. Where vLLM has the same one, only the prefix differs."""

import time
from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from tilewise.engine.stats import Stats
from tilewise.outputs import RequestOutput
from tilewise.server.admission import Admission

_SECONDS = [scale * step for scale in (0.001, 0.01, 0.1, 1, 10, 100) for step in (1, 2.5, 5)]


class Metrics:
    def __init__(self, model: str, stats: Callable[[], Stats], admission: Admission) -> None:
        self._model, self._stats, self._admission = model, stats, admission
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)
        self.first_token = self._histogram("time_to_first_token", "From a parsed request to its first token.")
        self.between_tokens = self._histogram("inter_token_latency", "Between two tokens of an answer.")
        self.whole = self._histogram("e2e_request_latency", "From a parsed request to its last token.")
        self._answers = self._counter("request_success", "Finished answers.", "finished_reason")
        self._statuses = self._counter("http_requests", "POST requests. 499: the client left.", "status")

    def text(self) -> bytes:
        return generate_latest(self._registry)

    def count_status(self, status: int) -> None:
        self._statuses.labels(self._model, status).inc()

    def count_answer(self, finish_reason: str) -> None:
        self._answers.labels(self._model, finish_reason).inc()

    def collect(self) -> Iterator[Metric]:
        stats, admission = self._stats(), self._admission
        gauges = {
            "num_requests_running": (stats.running, "Sequences in the running batch."),
            "num_requests_waiting": (stats.waiting, "Sequences that wait for the batch."),
            "queued_requests": (admission.requests, "HTTP requests in progress."),
            "queued_bytes": (admission.bytes, "Bytes of their bodies and images."),
            "kv_cache_usage_perc": (stats.used_blocks / stats.total_blocks, "The share of KV blocks in use."),
        }
        counters = {
            "steps": (stats.steps, "Steps of the engine."),
            "num_preemptions": (stats.preemptions, "Sequences put back to make room."),
            "prompt_tokens": (stats.prompt_tokens, "Prompt tokens of finished requests."),
            "generation_tokens": (stats.generated_tokens, "Tokens generated."),
            "prefix_cache_queries": (stats.prompt_tokens, "Prompt tokens looked up in the prefix cache."),
            "prefix_cache_hits": (stats.cached_tokens, "Prompt tokens that it supplied."),
            "mm_cache_queries": (stats.images, "Images looked up in the image cache."),
            "mm_cache_hits": (stats.image_cache_hits, "Images that it supplied."),
            "tiles": (stats.tiles, "Tiles of the images that missed it."),
            "tiles_encoded": (stats.tiles_encoded, "Tiles that went through the vision tower."),
        }
        for kind, values in ((GaugeMetricFamily, gauges), (CounterMetricFamily, counters)):
            for name, (value, text) in values.items():
                family = kind(f"tilewise:{name}", text, labels=["model_name"])
                family.add_metric([self._model], value)
                yield family

    def _histogram(self, name: str, text: str) -> Histogram:
        histogram = Histogram(
            f"tilewise:{name}_seconds", text, ["model_name"], registry=self._registry, buckets=_SECONDS
        )
        return histogram.labels(self._model)

    def _counter(self, name: str, text: str, label: str) -> Counter:
        return Counter(f"tilewise:{name}", text, ["model_name", label], registry=self._registry)


class Stopwatch:
    """Times the outputs of one HTTP request."""

    def __init__(self, metrics: Metrics) -> None:
        self._metrics, self._start = metrics, time.perf_counter()
        self._last: dict[tuple[str, int], float] = {}

    def observe(self, delta: RequestOutput) -> None:
        now, metrics = time.perf_counter(), self._metrics
        if not self._last:
            metrics.first_token.observe(now - self._start)
        for answer in delta.outputs:
            key = (delta.request_id, answer.index)
            gaps = len(answer.token_ids) - (key not in self._last)  # a reader that lags gets several tokens at once
            for _ in range(gaps):
                metrics.between_tokens.observe((now - self._last.get(key, now)) / gaps)
            self._last[key] = now
            if answer.finish_reason:
                metrics.count_answer(answer.finish_reason)
        if delta.finished:
            metrics.whole.observe(now - self._start)
