"""Follows vLLM's scheduler, which reports after every step, including steps that produce no token."""

from typing import Any

from vllm.config import VllmConfig
from vllm.v1.metrics.loggers import StatLoggerBase
from vllm.v1.metrics.stats import IterationStats, MultiModalCacheStats, SchedulerStats

OFFLOADING_CONNECTOR = "OffloadingConnector"


class SchedulerStatsLogger(StatLoggerBase):
    """Keeps the latest statistics of one engine core. With data parallelism there are several cores."""

    def __init__(self, vllm_config: VllmConfig, engine_index: int = 0) -> None:
        self.passes = 0
        self.latest = SchedulerStats()
        self.host_tokens = 0
        """The size of the host tier. The core reports it only once, with its first step."""
        self.reload_seconds = 0.0
        self._workers = vllm_config.parallel_config.world_size

    def record(
        self,
        scheduler_stats: SchedulerStats | None,
        iteration_stats: IterationStats | None,
        mm_cache_stats: MultiModalCacheStats | None = None,
        engine_idx: int = 0,
    ) -> None:
        if scheduler_stats is not None:
            self.latest = scheduler_stats
            # A step counts as progress only if a request ran. The scheduler also reports while all of them wait, for
            # example for a grammar or a KV transfer.
            self.passes += scheduler_stats.num_running_reqs > 0
            if connector := scheduler_stats.kv_connector_stats:
                self._record_offloading(connector.get(OFFLOADING_CONNECTOR, connector))  # `MultiConnector` nests them.

    def _record_offloading(self, stats: dict[str, Any]) -> None:
        """Read a serialized `OffloadingConnectorStats`. Its counters hold only what was added since the last step."""
        seconds = sum(stats.get("data", {}).get("vllm:kv_offload_load_time", {}).values())
        self.reload_seconds += seconds / self._workers  # vLLM adds up the times of workers that copy side by side.
        for tier in stats.get("info") or ():
            if (tokens := tier.get("cpu_kv_cache_size_tokens", "")).isdigit():
                self.host_tokens = int(tokens)

    def log_engine_initialized(self) -> None:
        """Do nothing, because vLLM's default logger already logs this."""
