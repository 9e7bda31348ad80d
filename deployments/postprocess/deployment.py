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
from deployments.handles import remote_method
from deployments.model.loading import load_model
from deployments.postprocess.call_check import check_call
from deployments.postprocess.parser.parts import Call
from deployments.postprocess.reply import Reply
from deployments.relay import Address, Receiver, Sender

logger = logging.getLogger("ray.serve")


class Postprocess:
    async def __init__(  # type: ignore[misc]
        self, specs: list[ModelSpec], generators: dict[str, DeploymentHandle[Any]]
    ) -> None:
        self._models = {spec.name: load_model(spec) for spec in specs}
        # The one place where a model's name leads to its Generate deployment.
        self._generate = {name: remote_method(handle, "generate", stream=True) for name, handle in generators.items()}
        self._receiver: Receiver[GenerateItem] = Receiver(GenerateItem)
        self._sender: Sender[PostprocessItem] = Sender()
        self._checker = ThreadPoolExecutor(1, "call-check")  # No reply waits for the check.
        self._outcomes = Counter("baton_tool_calls", "Tool calls by how they fit their tool.", ("model", "outcome"))

    async def reply(self, address: Address, prompt: Prompt) -> AsyncIterator[bytes]:
        async def work(send: Callable[[PostprocessItem], None]) -> None:
            reply = Reply(self._models[prompt.model], prompt, self._receiver, send)
            await reply.run(self._generate[prompt.model])
            if reply.calls:
                self._checker.submit(self._count, prompt.model, reply.calls, prompt.shape.callable(prompt.tools))

        async for frame in self._sender.stream(address, work):
            yield frame

    def _count(self, model: str, calls: list[Call], tools: list[Tool]) -> None:
        for call in calls:
            outcome, keyword = check_call(call.name, "".join(call.arguments), tools)
            self._outcomes.inc(tags={"model": model, "outcome": outcome})
            if outcome not in ("valid", "unchecked"):
                logger.warning("A call of %r by the model %r missed: %s %r", call.name, model, outcome, keyword[:200])
