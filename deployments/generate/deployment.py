"""The Generate deployment: one for each model, and the only one that holds a GPU."""

import asyncio
from collections.abc import AsyncIterator, Callable
from dataclasses import asdict
from typing import Any

from ray import serve

from deployments.contracts.model import ModelSpec
from deployments.contracts.prompt import Prompt
from deployments.contracts.steps import GenerateItem
from deployments.generate.engines import ENGINES, start_engine
from deployments.generate.generator import Generator
from deployments.generate.grammar.probe import probe
from deployments.model.loading import load_model
from deployments.routing.choosers import RecentPrefixes
from deployments.runtime.process import tune_process
from deployments.telemetry import metrics, tracing
from deployments.telemetry.reports import replica_reporter
from deployments.transport.relay import Address, Sender


class Generate:
    _is_up = False  # Serve calls `__del__` even if the constructor failed.

    async def __init__(self, spec: ModelSpec) -> None:  # type: ignore[misc]
        model = load_model(spec)
        self._name = spec.name
        if ENGINES[spec.engine].enforces_grammars:
            probe.start()
        self._engine = start_engine(model)
        try:
            await self._engine.prepare()
        except BaseException:
            self._engine.close()
            raise
        self._generator = Generator(model, self._engine, serve.get_replica_context().replica_id.unique_id)
        self._sender: Sender[GenerateItem] = Sender()
        self._recent = RecentPrefixes()
        tracing.provider()
        tune_process()
        self._reporter = replica_reporter(self._set_gauges)
        self._watching = asyncio.create_task(self._generator.watch())
        self._is_up = True

    async def generate(self, address: Address, prompt: Prompt) -> AsyncIterator[bytes]:
        async def work(send: Callable[[GenerateItem], None]) -> None:
            with tracing.span("Generate", prompt.trace) as prompt.trace:
                await self._generator.generate(prompt, send)

        self._recent.add(prompt.affinity)
        async for frame in self._sender.stream(address, work):
            yield frame

    async def reconfigure(self, _: Any) -> None:
        """Serve demands it of a deployment with a `user_config`, which is here only for Ingress to read."""

    async def record_autoscaling_stats(self) -> dict[str, float]:
        return asdict(self._engine.load())

    async def record_routing_stats(self) -> dict[str, Any]:
        return self._recent.published()

    async def check_health(self) -> None:
        self._generator.check_health()

    async def __del__(self) -> None:
        if self._is_up:
            self._is_up = False
            self._watching.cancel()
            await self._reporter.close()
            self._engine.close()

    def _set_gauges(self) -> None:
        load = self._engine.load()
        metrics.ENGINE_REQUESTS.labels(self._name, "running").set(load.running)
        metrics.ENGINE_REQUESTS.labels(self._name, "waiting").set(load.waiting)
        metrics.KV_USE.labels(self._name).set(load.kv_use)
