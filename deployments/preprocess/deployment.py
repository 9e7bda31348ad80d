"""The Preprocess deployment: one pool for all models."""

from typing import Any

from deployments.contracts.model import ModelSpec
from deployments.model.cache import ModelCache
from deployments.model.loading import load_model
from deployments.preprocess.answering import Answerer
from deployments.preprocess.preprocessor import Preprocessor
from deployments.runtime.process import tune_process
from deployments.telemetry import tracing


class Preprocess:
    async def __init__(self, specs: list[ModelSpec]) -> None:  # type: ignore[misc]
        self._answerer = Answerer(ModelCache(specs, lambda spec: Preprocessor(load_model(spec))))
        tracing.provider()
        tune_process()

    async def call(self, key: int | None, asks: list[bytes]) -> list[Any]:
        """`key` is for the caller's router."""
        return await self._answerer.answer(asks)
