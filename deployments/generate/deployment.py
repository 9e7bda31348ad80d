"""The Generate deployment: one for each model, and the only one that holds a GPU."""

from collections.abc import AsyncIterator
from functools import partial

from deployments.contracts.model import ModelSpec
from deployments.contracts.prompt import Prompt
from deployments.contracts.steps import GenerateItem
from deployments.generate.engines import start_engine
from deployments.generate.engines.base import Engine
from deployments.generate.generator import Generator
from deployments.model.loading import load_model
from deployments.relay import Address, Sender


class Generate:
    _engine: Engine | None = None  # Serve calls `__del__` even if the constructor failed.

    async def __init__(self, spec: ModelSpec) -> None:  # type: ignore[misc]
        model = load_model(spec)
        self._engine = start_engine(model)
        self._generator = Generator(model, self._engine)
        self._sender: Sender[GenerateItem] = Sender()

    async def generate(self, address: Address, prompt: Prompt) -> AsyncIterator[bytes]:
        async for frame in self._sender.stream(address, partial(self._generator.generate, prompt)):
            yield frame

    async def check_health(self) -> None:
        if self._engine:
            self._engine.check_health()

    def __del__(self) -> None:
        if self._engine:
            self._engine.close()
            self._engine = None
