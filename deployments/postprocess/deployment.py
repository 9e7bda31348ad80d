"""The Postprocess deployment: one pool for all models."""

from collections.abc import AsyncIterator, Callable
from typing import Any

from ray.serve.handle import DeploymentHandle

from deployments.contracts.events import PostprocessItem
from deployments.contracts.model import ModelSpec
from deployments.contracts.prompt import Prompt
from deployments.contracts.steps import GenerateItem
from deployments.handles import remote_method
from deployments.model.loading import load_model
from deployments.postprocess.reply import Reply
from deployments.relay import Address, Receiver, Sender


class Postprocess:
    async def __init__(  # type: ignore[misc]
        self, specs: list[ModelSpec], generators: dict[str, DeploymentHandle[Any]]
    ) -> None:
        self._models = {spec.name: load_model(spec) for spec in specs}
        # The one place where a model's name leads to its Generate deployment.
        self._generate = {name: remote_method(handle, "generate", stream=True) for name, handle in generators.items()}
        self._receiver: Receiver[GenerateItem] = Receiver(GenerateItem)
        self._sender: Sender[PostprocessItem] = Sender()

    async def reply(self, address: Address, prompt: Prompt) -> AsyncIterator[bytes]:
        async def work(send: Callable[[PostprocessItem], None]) -> None:
            await Reply(self._models[prompt.model], prompt, self._receiver, send).run(self._generate[prompt.model])

        async for frame in self._sender.stream(address, work):
            yield frame
