"""The headers that tell a client what is left of its key's limits, as OpenAI and Anthropic write them."""

import math
from datetime import UTC, datetime, timedelta
from itertools import product

from serve_app.access.rates import Allowance

_FIELDS = ("limit", "remaining", "reset")
NAMES = [
    name
    for kind, field in product(("requests", "tokens"), _FIELDS)
    for name in (f"x-ratelimit-{field}-{kind}", f"anthropic-ratelimit-{kind}-{field}")
]


def rate_headers(allowance: Allowance) -> list[tuple[bytes, bytes]]:
    headers: dict[str, object] = {}
    for kind, (limit, remaining, reset_s) in allowance.balances().items():
        reset_at = datetime.now(UTC) + timedelta(seconds=math.ceil(reset_s))
        openai, anthropic = (limit, remaining, f"{math.ceil(reset_s)}s"), (limit, remaining, f"{reset_at:%FT%TZ}")
        headers |= {f"x-ratelimit-{field}-{kind}": value for field, value in zip(_FIELDS, openai, strict=True)}
        headers |= {f"anthropic-ratelimit-{kind}-{f}": value for f, value in zip(_FIELDS, anthropic, strict=True)}
    return [(name.encode(), str(value).encode()) for name, value in headers.items()]
