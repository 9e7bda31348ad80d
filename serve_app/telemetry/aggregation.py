"""The whole graph's metrics, added up from the replicas' reports."""

import asyncio
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress

import msgspec
from prometheus_client import Metric
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.exposition import generate_latest
from prometheus_client.registry import Collector

from deployments.contracts.errors import Unavailable
from deployments.runtime.kv_store import KeyValueStore
from deployments.telemetry import metrics
from deployments.telemetry.reports import MetricFamily, Report, Reporter, reports_of
from serve_app.discovery.status import ClusterStatus

LIVE_S = 20
"""An older report still counts towards the counters, but not towards the gauges."""
GONE_S = 3600
_RETIRE_EVERY_S = 600
_RETIRED = "~"


def _current(found: dict[str, bytes]) -> tuple[int, dict[str, Report]]:
    """Decodes the reports, and returns the number of the latest retired total with the reports that count.

    A retired total is the sum of the reports of replicas that are gone. The latest one counts, and so does every report
    that it does not include.
    """
    reports = {key: msgspec.json.decode(value, type=Report) for key, value in found.items()}
    sums = {int(key.rpartition(_RETIRED)[2]): key for key in reports if f"/{_RETIRED}" in key}
    number = max(sums, default=0)
    replaced = {*reports[sums.pop(number)].includes, *sums.values()} if sums else set()
    return number, {key: report for key, report in reports.items() if key not in replaced}


def _added(reports: dict[str, Report], live_since: float) -> list[MetricFamily]:
    about: dict[str, MetricFamily] = {}
    sums: dict[str, dict[tuple[str, tuple[tuple[str, str], ...]], float]] = {}
    for key, report in reports.items():
        for family in report.families:
            if family.type == "gauge" and report.at < live_since:
                continue
            # A ratio or a setting of one engine cannot be added to another's, so these are labelled by replica.
            is_own = family.type == "gauge" and (family.name.startswith("vllm:") or family.name.endswith("_ratio"))
            extra = {"replica": key.rpartition("/")[2]} if is_own else {}
            about[family.name], total = family, sums.setdefault(family.name, {})
            for name, labels, value in family.samples:
                series = name, tuple((labels | extra).items())
                total[series] = total.get(series, 0) + value
    return [
        MetricFamily(
            name, about[name].type, about[name].meaning, [(n, dict(labels), v) for (n, labels), v in total.items()]
        )
        for name, total in sums.items()
    ]


class _Fixed(Collector):
    def __init__(self, families: list[MetricFamily], more: list[Metric]) -> None:
        self._metrics = {m.name: Metric(m.name, m.documentation, m.type) for m in metrics.REGISTRY.collect()}
        for family in families:
            metric = self._metrics[family.name] = Metric(family.name, family.meaning, family.type)
            for sample in family.samples:
                metric.add_sample(*sample)
        self._more = more

    def collect(self) -> Iterable[Metric]:
        return [*self._metrics.values(), *self._more]


class MetricsAggregator:
    def __init__(self, kv_store: KeyValueStore, cluster: ClusterStatus, reporter: Reporter) -> None:
        self._kv_store = kv_store
        self._cluster = cluster
        self._reporter = reporter

    async def text(self, key: str | None = None) -> bytes:
        """Returns the metrics in Prometheus's text format. With a `key`, those of other keys are left out."""
        families = await self.families()
        for family in families if key is not None else ():
            family.samples = [sample for sample in family.samples if sample[1].get("key", key) == key]
        return await asyncio.to_thread(generate_latest, _Fixed(families, list(self._states())))

    async def families(self) -> list[MetricFamily]:
        """The sums over all replicas.

        This replica's own share is also read back from the key-value store. Otherwise the next scrape, on another
        replica, could show a counter going down.
        """
        await asyncio.gather(self._reporter.report(), self._cluster.refresh())
        found = [await self._kv_store.read(reports_of(application)) for application in self._cluster.applications()]

        def add() -> list[MetricFamily]:
            reports = {key: report for each in found for key, report in _current(each)[1].items()}
            return _added(reports, time.time() - LIVE_S)

        return await asyncio.to_thread(add)

    async def keep_small(self) -> None:
        while True:
            await asyncio.sleep(_RETIRE_EVERY_S)
            with suppress(Unavailable):
                for application in self._cluster.applications():
                    await self.retire(reports_of(application))

    async def retire(self, prefix: str) -> None:
        """Folds the reports of replicas that are long gone into one. If two replicas try at once, only one succeeds."""
        found = await self._kv_store.read(prefix)
        number, reports = _current(found)
        gone = {key: report for key, report in reports.items() if report.at < time.time() - GONE_S}
        if len(gone) > 1:
            replaced = [key for key in found if key in gone or key not in reports]
            total = msgspec.json.encode(Report(0, _added(gone, float("inf")), replaced))
            if await self._kv_store.put(f"{prefix}{_RETIRED}{number + 1}", total, overwrite=False):
                for key in replaced:
                    await self._kv_store.delete(key)

    def _states(self) -> Iterator[Metric]:
        replicas = GaugeMetricFamily("baton_replicas", "Running and wanted replicas.", labels=["deployment", "state"])
        for name, running, wanted in self._cluster.replicas():
            replicas.add_metric([name, "running"], running)
            replicas.add_metric([name, "wanted"], wanted)
        states = GaugeMetricFamily(
            "baton_model_state", "1 for the state that a model is in.", labels=["model", "state"]
        )
        for model, current in self._cluster.states().items():
            for state in ("ready", "starting", "asleep", "failed"):
                states.add_metric([model, state], state == current)
        formats = GaugeMetricFamily(
            "baton_format_problem",
            "1 if no family was proven on the model's own tool calls.",
            labels=["model", "family", "recognised_by"],
        )
        for spec in self._cluster.models():
            formats.add_metric([spec.name, spec.family, spec.recognised_by or ""], spec.format_problem is not None)
        yield from (replicas, states, formats)
