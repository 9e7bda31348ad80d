"""The autoscaling policy for Generate. Serve copies this module into its controller, so it imports nothing heavy."""

from typing import Any


def engine_load(context: Any, target_kv_use: float = 0.8, target_waiting: float = 4) -> tuple[float, dict[str, Any]]:
    """Return the most replicas that any one signal asks for. Serve then applies the bounds and the delays."""
    replicas = context.current_num_replicas
    if not replicas:  # A replica that is starting is kept, even if the request that woke it has given up.
        return context.target_num_replicas, {}
    reported = context.aggregated_metrics or {}
    running, waiting, kv_use, held, kv_demand = (
        sum(reported.get(name, {}).get(replica, 0) for replica in context.running_replicas)
        for name in ("running", "waiting", "kv_use", "held", "kv_demand")
    )
    # Serve counts calls, those still queued at Postprocess included. An engine counts each choice.
    # Held calls wait for room in a cache, and `kv_demand` has what they need.
    by_count = max(context.total_num_requests - held, running + waiting) / context.config.target_ongoing_requests
    # A queue inside the engines shows that they are full, even if the target has not been reached.
    by_queue = replicas * min(1 + waiting / max(running, 1), 2) if waiting > target_waiting * replicas else 0
    return max(by_count, by_queue, max(kv_use, kv_demand) / target_kv_use), {}
