"""Each replica reports its metrics to the cluster's key-value store every few seconds.

A scrape of `/metrics` reads only these reports, so it neither waits for a replica nor starts one.
"""

import asyncio
import contextvars
import logging
import time
import uuid
from collections.abc import Callable
from contextlib import suppress

import msgspec
import prometheus_client

from deployments.contracts.errors import Unavailable
from deployments.runtime.kv_store import KeyValueStore, RayKeyValueStore, folder
from deployments.telemetry import metrics

logger = logging.getLogger("ray.serve")

REPORT_S = 3.0


class MetricFamily(msgspec.Struct, array_like=True):
    name: str
    type: str
    meaning: str
    samples: list[tuple[str, dict[str, str], float]]


class Report(msgspec.Struct):
    at: float
    families: list[MetricFamily]
    includes: list[str] = msgspec.field(default_factory=list)
    """The reports of replicas that ended long ago are merged into one. It lists here the keys that it replaces."""


def reports_of(application: str) -> str:
    return folder("metrics", application)


def _families() -> list[MetricFamily]:
    vllm = [family for family in prometheus_client.REGISTRY.collect() if family.name.startswith("vllm:")]
    return [
        MetricFamily(f.name, f.type, f.documentation, [s[:3] for s in f.samples if not s.name.endswith("_created")])
        for f in [*metrics.REGISTRY.collect(), *vllm]
        if f.samples
    ]


class Reporter:
    def __init__(self, kv_store: KeyValueStore, application: str, refresh: Callable[[], None] = lambda: None) -> None:
        """`refresh` is called before each report, to set the gauges that are sampled."""
        self._kv_store = kv_store
        self._key = reports_of(application) + uuid.uuid4().hex[:12]
        self._refresh = refresh
        self._in_order = asyncio.Lock()
        self._task: asyncio.Task[None] | None = None

    def start(self) -> None:
        self._task = asyncio.create_task(self._keep(), context=contextvars.Context())

    async def report(self, is_last: bool = False) -> None:
        async with self._in_order:
            self._refresh()
            metrics.TASKS.set(len(asyncio.all_tasks()))
            families = [family for family in _families() if not is_last or family.type != "gauge"]
            await self._kv_store.put(self._key, msgspec.json.encode(Report(time.time(), families)))

    async def close(self) -> None:
        task, self._task = self._task, None
        if task:
            task.cancel()
            with suppress(Unavailable):
                await self.report(is_last=True)

    async def _keep(self) -> None:
        while True:
            await asyncio.sleep(REPORT_S)
            try:
                await self.report()
            except Unavailable:
                pass
            except Exception:
                logger.exception("The metrics could not be reported.")


def replica_reporter(refresh: Callable[[], None] = lambda: None) -> Reporter:
    from ray import serve

    reporter = Reporter(RayKeyValueStore(), serve.get_replica_context().app_name, refresh)
    reporter.start()
    return reporter
