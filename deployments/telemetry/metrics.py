"""Baton's metrics. Each process counts its own share, and `/metrics` adds them up. No label comes from a client."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from deployments.runtime.memory import STATS
from deployments.telemetry.histograms import LoopHistogram

REGISTRY = CollectorRegistry()

_SHORT_WAITS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10)
_WAITS = (*_SHORT_WAITS, 20, 30, 45, 60, 90, 120, 180, 240, 300, 420, 600, 900, 1800, 3600)
_GAPS = (0.0025, 0.005, 0.01, 0.015, 0.02, 0.03, 0.05, 0.075, 0.1, 0.2, 0.5, 1, 5, 30)


def _counter(name: str, meaning: str, *labels: str) -> Counter:
    return Counter(f"baton_{name}", meaning, labels, registry=REGISTRY)


def _gauge(name: str, meaning: str, *labels: str) -> Gauge:
    return Gauge(f"baton_{name}", meaning, labels, registry=REGISTRY)


def _seconds(name: str, meaning: str, buckets: tuple[float, ...], *labels: str) -> LoopHistogram:
    REGISTRY.register(histogram := LoopHistogram(f"baton_{name}_seconds", meaning, buckets, labels))
    return histogram


REQUESTS = _counter("requests", "Requests that have ended.", "api", "model", "status")
ERRORS = _counter("errors", "Failures by class, also those after a 200.", "api", "model", "error")
TOKENS = _counter("tokens", "Prompt tokens include the cached, and output tokens the reasoning.", "model", "kind")
KEY_TOKENS = _counter("key_tokens", "The tokens that each API key was charged.", "key", "model", "kind")
KEY_REQUESTS = _counter("key_requests", "Each API key's requests that have ended.", "key", "status")
DROPPED = _counter("dropped_records", "Log lines and recordings that could not be written.", "kind")
TOOL_CALLS = _counter("tool_calls", "The model's calls, by how they fit their tool.", "model", "outcome")
PARSE_FAILURES = _counter("parse_failures", "Calls that could not be read and went out as text.", "model")
SERVER_TOOL_CALLS = _counter("server_tool_calls", "Calls that the server ran.", "kind", "outcome")
EVICTED_TOKENS = _counter("evicted_prefill_tokens", "Tokens that were prefilled again after an eviction.", "model")
OVERDUE_HOLDS = _counter("overdue_holds", "Requests that were held for longer than max_hold_s.", "model")

DURATION = _seconds("request_duration", "From a generating request's arrival to its end.", _WAITS, "api", "model")
FIRST_TOKEN = _seconds("time_to_first_token", "From a request's arrival to its first token.", _WAITS, "model")
FIRST_TOKEN_UNHELD = _seconds(
    "unheld_time_to_first_token", "The time to the first token, less the time held.", _WAITS, "model"
)
BETWEEN_TOKENS = _seconds("inter_token_latency", "Between a reply's tokens, at Ingress.", _GAPS, "model")
STAGE = _seconds("stage", "A request's time in each stage.", _WAITS, "model", "stage")

QUEUED = _gauge("queued_requests", "Requests that no engine has accepted yet.", "model")
ENGINE_REQUESTS = _gauge("engine_requests", "Sequences that run or wait in the engines.", "model", "state")
CONVERSATIONS = _gauge("conversations", "Conversations that are resident in a KV cache or held.", "model", "state")
WORKING_SET = _gauge("working_set_tokens", "What the resident and the held conversations need together.", "model")
KV_CAPACITY = _gauge("kv_capacity_tokens", "What the engines can keep cached for conversations.", "model")
TASKS = _gauge("tasks", "The replicas' asyncio tasks. With no traffic, a rise is a leak.")
KV_USE = _gauge("kv_cache_use_ratio", "The share of an engine's KV cache that running requests hold.", "model")


class _Caches(Collector):
    """The caches count in plain integers, because a turn of an agent makes hundreds of look-ups."""

    def collect(self) -> Iterator[Metric]:
        lookups = CounterMetricFamily("baton_cache_lookups", "Look-ups in Baton's caches.", labels=["cache", "result"])
        sizes = GaugeMetricFamily("baton_cache_bytes", "The memory that each cache holds.", labels=["cache"])
        for name, stats in list(STATS.items()):
            lookups.add_metric([name, "hit"], stats.hits)
            lookups.add_metric([name, "miss"], stats.misses)
            sizes.add_metric([name], stats.bytes)
        yield from (lookups, sizes)


REGISTRY.register(_Caches())
