"""What the engine's scheduler is doing. It reports after every step, also one that gives no token."""

from vllm.config import VllmConfig
from vllm.v1.metrics.loggers import StatLoggerBase
from vllm.v1.metrics.stats import IterationStats, MultiModalCacheStats, SchedulerStats


class SchedulerStatsLogger(StatLoggerBase):
    """Of one engine core. With data parallelism there are several."""

    def __init__(self, vllm_config: VllmConfig, engine_index: int = 0) -> None:
        self.passes = 0
        self.latest = SchedulerStats()

    def record(
        self,
        scheduler_stats: SchedulerStats | None,
        iteration_stats: IterationStats | None,
        mm_cache_stats: MultiModalCacheStats | None = None,
        engine_idx: int = 0,
    ) -> None:
        if scheduler_stats is not None:
            self.latest = scheduler_stats
            # A scheduler whose requests all wait, as for a grammar or a KV transfer, reports too.
            self.passes += scheduler_stats.num_running_reqs > 0

    def log_engine_initialized(self) -> None:
        """vLLM's own logger says it."""
