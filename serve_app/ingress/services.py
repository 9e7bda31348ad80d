"""All that an Ingress replica holds, put together without Ray."""

import asyncio
import contextvars
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from deployments.runtime.kv_store import Board
from deployments.telemetry.reports import Reporter
from serve_app.access.keys import Keys
from serve_app.access.quotas import Quotas
from serve_app.api.responses.state import State
from serve_app.discovery.status import Details, Overview
from serve_app.http.active_requests import Gate
from serve_app.pipeline.client import Graph
from serve_app.settings.application import Limits, Settings, checked
from serve_app.telemetry.aggregation import Totals


class Front:
    def __init__(
        self,
        application: str,
        settings: Settings,
        graph: Graph,
        state: State,
        keys: Keys,
        board: Board,
        ask: Callable[[], Awaitable[Details]],
    ) -> None:
        self.settings = settings
        self.graph = graph
        self.state = state
        self.keys = keys
        self.gate = Gate()
        self.overview = Overview(application, graph.catalogue, settings.model_applications, ask)
        self.quotas = Quotas(board, application)
        self._reporter = Reporter(board, application)
        self.totals = Totals(board, self.overview, self._reporter)
        self._tasks: list[asyncio.Task[None]] = []
        self.set_limits({})

    def set_limits(self, changes: Mapping[str, Any]) -> None:
        """`changes` stand in for the application's own values."""
        own = self.settings.model_dump(include=set(Limits.model_fields))
        limits = checked(Limits, own | dict(changes), under=("user_config",))
        self.quotas.limits = limits.key_limits
        self.quotas.max_requests = limits.max_requests
        self.graph.max_queued = max(limits.max_requests // 2, 1)
        self.graph.start_timeout_s = limits.start_timeout_s

    def start(self) -> None:
        self.state.start()
        self._reporter.start()
        loops = (
            self.overview.discover(),
            self.quotas.keep(),
            self.totals.keep_small(),
            self.keys.follow_file(),
            self.gate.drop_blocked(),
        )
        self._tasks = [asyncio.create_task(loop, context=contextvars.Context()) for loop in loops]

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await self.state.close()
        await self._reporter.close()
