"""Environment variables that Ray and vLLM read once, when they are imported. This module imports neither."""

import resource
import sys

REPLICAS = {
    # Serve's extra threads guard against code that blocks the event loop. Baton's never does, so they only cost CPU.
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
    # Handles do not see the calls on a channel, so the replicas must report their own load for autoscaling.
    "RAY_SERVE_COLLECT_AUTOSCALING_METRICS_ON_HANDLE": "0",
    # The fast path buffers 1,000 log lines, which would delay warnings. Baton has no access log to gain from that.
    "RAY_SERVE_REQUEST_PATH_LOG_BUFFER_SIZE": "1",
    # Serve hands its own metrics to Ray ten times a second, though Ray exports them only every ten seconds.
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "2000",
    "TOKENIZERS_PARALLELISM": "false",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "VLLM_NO_USAGE_STATS": "1",
}
"""The variables that `build_app` gives every replica, however the graph is started."""

SHARED_STAGES = {
    # glibc gives each thread a heap of its own, where freed memory is of no use to the others.
    "MALLOC_ARENA_MAX": "1",
    # By default it returns a freed history to the kernel, and then pays a page fault for every 4 kB of the next.
    "MALLOC_MMAP_THRESHOLD_": str(16 * 2**20),
    "MALLOC_TRIM_THRESHOLD_": str(32 * 2**20),
}
"""What Ingress, Preprocess and Postprocess get besides. On Generate, vLLM's processes would inherit it."""

PATIENCE = {"RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "60"}
"""Serve gives up on its proxy after three checks of 5 s, which is too soon on a busy machine."""

FAST_PATH = {
    **PATIENCE,
    "RAY_SERVE_THROUGHPUT_OPTIMIZED": "1",
    "RAY_SERVE_ENABLE_HA_PROXY": "1",
    # By default, when HAProxy reloads, the streams that its old process still serves are cut after two minutes.
    "RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S": "3600",
    # A frozen replica cannot drain. Without this it would hold its GPU for the whole graceful shutdown timeout.
    "RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS": "1",
    # With `splice-request`, HAProxy 2.8 does not notice a client's disconnect until the reply begins, if the client
    # sent its body after its headers, as Python's clients do. Ray has no setting for that option, so it is appended to
    # this value, which Ray copies into HAProxy's config.
    "RAY_SERVE_HAPROXY_BALANCE_ALGORITHM": "leastconn\n    no option splice-request",
}
"""Serve's options for high throughput, which its controller and proxy need as well as the replicas.

An application's code cannot set variables for those two, so each file in `configs/` repeats these.
"""

MAX_CONNECTIONS = 24_000

NO_OUTSIDE_CONTACTS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9",
    # This keeps a node on loopback. Otherwise Ray finds its own address by connecting a socket to a public one.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "FLASHINFER_CUBINS_REPOSITORY": "http://127.0.0.1:9",
}
"""The variables that keep a cluster on one machine from contacting outside addresses.

No variable turns off Ray's probe for a cloud provider. `cli/cluster.py` does that with a file.
"""


def fast_path() -> dict[str, str]:
    """`FAST_PATH` on Linux, and nothing on the platforms for which Ray ships no HAProxy."""
    if sys.platform != "linux":
        return {}
    # HAProxy keeps the connection of a refused request until its client sends more, so Ray's 4,096 soon run out.
    # It needs up to two and a half files for each, and does not start if it may not open that many.
    files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    connections = min((files - 500) * 2 // 5, MAX_CONNECTIONS)
    return FAST_PATH | ({"RAY_SERVE_HAPROXY_MAXCONN": str(connections)} if connections > 4096 else {})
