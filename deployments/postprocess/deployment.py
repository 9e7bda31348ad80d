"""The Postprocess deployment: one pool for all models."""

import logging
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ray.serve.handle import DeploymentHandle
from ray.util.metrics import Counter

from deployments.contracts.events import PostprocessItem
from deployments.contracts.model import ModelSpec
from deployments.contracts.prompt import Prompt
from deployments.contracts.request import Tool
from deployments.contracts.steps import GenerateItem
from deployments.model.cache import ModelCache
from deployments.model.loading import load_model
from deployments.postprocess.call_check import check_call
from deployments.postprocess.parser.parts import ParsedCall
from deployments.postprocess.reply import Reply
from deployments.runtime.process import tune_process
from deployments.telemetry import metrics, tracing
from deployments.telemetry.reports import Reporter, replica_reporter
from deployments.transport.handles import Generators
from deployments.transport.relay import Address, Receiver, Sender

logger = logging.getLogger("ray.serve")


class Postprocess:
    _reporter: Reporter | None = None  # Serve calls `__del__` even if the constructor failed.

    async def __init__(  # type: ignore[misc]
        self, specs: list[ModelSpec], generators: dict[str, DeploymentHandle[Any]]
    ) -> None:
        self._models = ModelCache(specs, load_model)
        self._generators = Generators(generators)
        self._receiver: Receiver[GenerateItem] = Receiver(GenerateItem)
        self._sender: Sender[PostprocessItem] = Sender()
        self._checker = ThreadPoolExecutor(1, "call-check")  # No reply waits for the check.
        self._outcomes = Counter("baton_tool_calls", "Tool calls by how they fit their tool.", ("model", "outcome"))
        tracing.provider()
        tune_process()
        self._reporter = replica_reporter()

    async def reply(self, address: Address, prompt: Prompt, external: ModelSpec | None) -> AsyncIterator[bytes]:
        async def work(send: Callable[[PostprocessItem], None]) -> None:
            with tracing.span("Postprocess", prompt.trace) as prompt.trace:
                model = await self._models.get(prompt.model, external)
                reply = Reply(model, prompt, self._receiver, send)
                await reply.run(self._generators.of(model.spec))
            if reply.calls:
                self._checker.submit(self._count, prompt.model, reply.calls, prompt.constraints.callable(prompt.tools))

        async for frame in self._sender.stream(address, work):
            yield frame

    async def __del__(self) -> None:
        if self._reporter:
            await self._reporter.close()

    def _count(self, model: str, calls: list[ParsedCall], tools: list[Tool]) -> None:
        for call in calls:
            outcome, keyword = check_call(call.name, "".join(call.arguments), tools)
            metrics.TOOL_CALLS.labels(model, outcome).inc()
            self._outcomes.inc(tags={"model": model, "outcome": outcome})
            if outcome not in ("valid", "unchecked"):
                logger.warning("A call of %r by the model %r missed: %s %r", call.name, model, outcome, keyword[:200])
