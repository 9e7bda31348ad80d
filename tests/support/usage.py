from collections import Counter


def counts_of(usage):
    """A reply's `usage` on any API, as `/v1/usage` counts it."""
    counts = Counter(requests=1)
    for part in usage.get("iterations") or [usage]:
        given = part.get("prompt_tokens_details") or part.get("input_tokens_details") or {}
        made = part.get("completion_tokens_details") or part["output_tokens_details"]
        counts["prompt_tokens"] += part.get("prompt_tokens", part.get("input_tokens")) + part.get(
            "cache_read_input_tokens", 0
        )
        counts["cached_tokens"] += given.get("cached_tokens", part.get("cache_read_input_tokens"))
        counts["output_tokens"] += part.get("completion_tokens", part.get("output_tokens"))
        counts["reasoning_tokens"] += made.get("reasoning_tokens", made.get("thinking_tokens"))
    return counts
