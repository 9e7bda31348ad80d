"""The metrics that have an API key's name as a label."""

from functools import cache

from msgspec.structs import astuple

from deployments.contracts.events import Usage
from deployments.telemetry import metrics

MAX_NAMES = 200
OTHERS = "(others)"
"""The label of the keys beyond `MAX_NAMES`. No key can have this name."""

_names: set[str] = set()
_tokens = cache(metrics.KEY_TOKENS.labels)
_requests = cache(metrics.KEY_REQUESTS.labels)


def _label(name: str) -> str:
    if len(_names) < MAX_NAMES:
        _names.add(name)
    return name if name in _names else OTHERS


def count_tokens(name: str, model: str, usage: Usage) -> None:
    if name:
        for kind, count in zip(("prompt", "cached", "output", "reasoning"), astuple(usage), strict=True):
            _tokens(_label(name), model, kind).inc(count)


def count_request(name: str, status: int) -> None:
    if name:
        _requests(_label(name), status).inc()
