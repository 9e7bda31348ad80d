"""Follows vLLM's scheduler, which reports after every step, including steps that produce no token."""

from vllm.config import VllmConfig
from vllm.v1.metrics.loggers import StatLoggerBase
from vllm.v1.metrics.stats import IterationStats, MultiModalCacheStats, SchedulerStats


class SchedulerStatsLogger(StatLoggerBase):
    """Keeps the latest statistics of one engine core. With data parallelism there are several cores."""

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
            # A step counts as progress only if a request ran. The scheduler also reports while all of them wait, for
            # example for a grammar or a KV transfer.
            self.passes += scheduler_stats.num_running_reqs > 0

    def log_engine_initialized(self) -> None:
        """Do nothing, because vLLM's default logger already logs this."""
