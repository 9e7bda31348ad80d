"""An Ingress replica without Ray: the long-lived objects that its routes share, and their background tasks."""

import asyncio
import contextvars
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from starlette.types import ASGIApp

from deployments.contracts.errors import SettingsError
from deployments.contracts.model import ModelSpec
from deployments.runtime.kv_store import KeyValueStore
from deployments.telemetry.reports import Reporter
from deployments.transport.pool import Deployment
from deployments.transport.slots import MAX_ONGOING_REQUESTS
from serve_app.access.control import Access
from serve_app.access.keys import Keys
from serve_app.api.batches.lines import answer_line
from serve_app.api.responses.backend import ResponsesBackend
from serve_app.batches.manager import BatchManager
from serve_app.discovery.adapters import SharedAdapters
from serve_app.discovery.catalogue import Catalogue
from serve_app.discovery.status import ClusterStatus, Details
from serve_app.hooks.steps import Hooks
from serve_app.http.active_requests import ActiveRequests
from serve_app.pipeline.client import Pipeline
from serve_app.recording.destination import RequestLog
from serve_app.recording.recorder import Recorder
from serve_app.settings.application import AdmissionLimits, Settings, checked
from serve_app.store.database import Database
from serve_app.store.ledger import Ledger
from serve_app.telemetry.aggregation import MetricsAggregator
from serve_app.telemetry.failures import RecentFailures


class Services:
    def __init__(
        self,
        *,
        application: str,
        settings: Settings,
        specs: list[ModelSpec],
        preprocess: Deployment,
        postprocess: Deployment,
        database: Database | None,
        keys: Keys,
        sealing_keys: list[str],
        kv_store: KeyValueStore,
        serve_details: Callable[[], Awaitable[Details]],
        spool_folder: Path | None = None,
        hook_handles: Mapping[str, Any] | None = None,
    ) -> None:
        self.settings = settings
        self.database = database
        self.hooks = Hooks(settings.hooks, hook_handles or {})
        self.batches = BatchManager(database, settings.response_ttl_days * 86400) if database else None
        self.access = access = Access(keys, kv_store, application)
        self.ledger = Ledger(database, spool_folder)
        self.pipeline = pipeline = Pipeline(
            Catalogue(specs), preprocess, postprocess, settings.media_urls, access, self.ledger.charge, self.hooks
        )
        self.adapters = SharedAdapters(kv_store, application, pipeline.catalogue) if settings.runtime_adapters else None
        self.recorder = Recorder(database, pipeline.catalogue)
        self.failures = RecentFailures(kv_store, application)
        self.log = RequestLog(settings, self.recorder, self.failures)
        self.state = ResponsesBackend(pipeline, settings, database, sealing_keys, access, self.log)
        self.keys = keys
        self.active_requests = ActiveRequests()
        self.cluster = ClusterStatus(application, pipeline.catalogue, settings.model_applications, serve_details)
        self._reporter = Reporter(kv_store, application)
        self.aggregator = MetricsAggregator(kv_store, self.cluster, self._reporter)
        self._tasks: list[asyncio.Task[None]] = []
        self.set_limits({})

    def set_limits(self, changes: Mapping[str, Any]) -> None:
        """Apply Ingress's `user_config`. A limit that it does not name keeps its value from the `args`."""
        own = {name: getattr(self.settings, name) for name in AdmissionLimits.model_fields}
        limits = checked(AdmissionLimits, own | dict(changes), under=("user_config",))
        if limits.recorder.is_on and self.database is None:
            raise SettingsError("The setting `recorder` needs the store, which is off.")
        if self.batches:
            self.batches.concurrency = limits.batch_concurrency
        self.recorder.settings = limits.recorder
        self.access.policies.set(limits.keys)
        self.access.quotas.limits = limits.key_limits
        self.access.quotas.max_requests = limits.max_requests
        # Serve counts an idle WebSocket as a request, so they must leave its places for `max_requests` free.
        self.active_requests.max_sockets = min(limits.max_requests, MAX_ONGOING_REQUESTS - limits.max_requests)
        self.pipeline.max_queued = max(limits.max_requests // 2, 1)
        self.pipeline.start_timeout_s = limits.start_timeout_s

    def start(self, app: ASGIApp) -> None:
        if self.batches:
            self.batches.start(partial(answer_line, app))
        self.pipeline.connect()
        self.state.start()
        self._reporter.start()
        loops = (
            self.cluster.discover(),
            self.access.quotas.keep(),
            self.access.rates.keep(),
            self.ledger.keep(),
            self.recorder.keep_small(),
            self.failures.keep(),
            self.aggregator.keep_small(),
            self.keys.follow_file(),
            *([self.adapters.follow()] if self.adapters else []),
            self.active_requests.drop_blocked(),
        )
        self._tasks = [asyncio.create_task(loop, context=contextvars.Context()) for loop in loops]

    async def stop_batches(self) -> None:
        """Leaves them to other replicas. Otherwise a drain would wait for their lines."""
        if self.batches:
            await self.batches.close()

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await self.stop_batches()
        await self.state.close()
        await self.log.close()
        await self.ledger.close()
        if self.database:
            await self.database.close()
        await self._reporter.close()
