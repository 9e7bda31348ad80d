"""Answering Ingress's asks, without letting a slow one hold up the others."""

import asyncio
import logging
import pickle
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from deployments.contracts.asks import SMALL_BYTES, Ask, AskAlone
from deployments.contracts.errors import BatonError, InvalidRequest
from deployments.model.cache import ModelCache
from deployments.preprocess.preprocessor import Preprocessor
from deployments.runtime.deadline import deadline
from deployments.telemetry import tracing

logger = logging.getLogger("ray.serve")

_INLINE_LIMIT_S = 0.25


def _within(seconds: float, work: Callable[[], Any]) -> Any:
    with deadline(seconds):
        return work()


class Answerer:
    def __init__(self, models: ModelCache[Preprocessor]) -> None:
        self._models = models

    async def answer(self, asks: list[bytes]) -> list[Any]:
        """Errors are returned, because Serve would log even a refusal with its traceback."""
        return [await self._answer(pickled, is_alone=len(asks) == 1) for pickled in asks]

    async def _answer(self, pickled: bytes, is_alone: bool) -> Any:
        try:
            ask: Ask = pickle.loads(pickled)
            with tracing.span("Preprocess", ask.trace):
                work = partial(getattr(await self._models.get(ask.model, ask.external), ask.method), *ask.arguments)
                return await self._run(work, len(pickled), is_alone)
        except BatonError as error:
            return error
        except Exception:
            logger.exception("A request failed.")
            return BatonError("The server failed while preparing the prompt.")

    async def _run(self, work: Callable[[], Any], size: int, is_alone: bool) -> Any:
        if size <= SMALL_BYTES:
            with suppress(TimeoutError):
                return _within(_INLINE_LIMIT_S, work)
        if not is_alone:
            return AskAlone()
        try:
            return await asyncio.to_thread(_within, seconds := 20 + size // 100_000, work)
        except TimeoutError:
            raise InvalidRequest(f"Preparing the prompt was cut off after {seconds} s.") from None
