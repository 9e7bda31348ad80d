"""Variables that Ray and vLLM read once, at import. This module imports neither."""

import sys

REPLICAS = {
    # Baton never blocks a replica's loop, so the threads that guard against that are pure cost.
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
    # A long conversation does not fit gRPC's default of 4 MiB.
    "RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH": str(512 * 2**20),
    # The fast path would hold a warning back until 1,000 lines have gathered. There are no access lines to batch.
    "RAY_SERVE_REQUEST_PATH_LOG_BUFFER_SIZE": "1",
    # Serve hands its own metrics to Ray ten times a second, though Ray exports them only every ten seconds.
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "2000",
    "TOKENIZERS_PARALLELISM": "false",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "VLLM_NO_USAGE_STATS": "1",
}
"""What `build_app` gives every replica, however the graph is started."""

FAST_PATH = {
    "RAY_SERVE_THROUGHPUT_OPTIMIZED": "1",
    "RAY_SERVE_ENABLE_HA_PROXY": "1",
    # By default a reloaded HAProxy cuts the streams of its old process after two minutes.
    "RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S": "3600",
    # A frozen replica cannot drain, and would hold its GPU for as long as a healthy one may take to.
    "RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS": "1",
    # With `splice-request`, HAProxy 2.8 misses the disconnect of a client that sent its body after its headers,
    # as Python's do, until the reply begins. Ray has no setting for the option, so it rides on this one's line.
    "RAY_SERVE_HAPROXY_BALANCE_ALGORITHM": "leastconn\n    no option splice-request",
}
"""What Serve's controller and proxy need too. Code cannot reach them, so each file in `configs/` repeats it."""

NO_OUTSIDE_CONTACTS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9",
    # Keeps a node on loopback. Otherwise Ray finds its address by connecting a socket to a public one.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "FLASHINFER_CUBINS_REPOSITORY": "http://127.0.0.1:9",
}
"""For a cluster of one machine. Ray's probe for a cloud provider has no variable: see `cli/cluster.py`."""


def fast_path() -> dict[str, str]:
    """`FAST_PATH`, or what is left of it where Ray ships no HAProxy."""
    return FAST_PATH if sys.platform == "linux" else {}
