"""The Preprocess deployment: one pool for all models."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, Literal

import msgspec

from deployments.contracts.errors import BatonError, InvalidRequest
from deployments.contracts.model import ModelSpec
from deployments.model.loading import load_model
from deployments.model.shelf import Shelf
from deployments.preprocess.preprocessor import Preprocessor
from deployments.preprocess.time_limit import TimeLimits
from deployments.telemetry import tracing

logger = logging.getLogger("ray.serve")

Method = Literal["prepare", "tokenize", "detokenize", "pieces"]

_INLINE_BYTES = 16_000
"""A few milliseconds of work. Anything larger goes to a thread, so that it holds up no other request."""
_INLINE_LIMIT_S = 0.25


def _size(payload: object) -> int:
    try:
        return len(msgspec.msgpack.encode(payload))
    except OverflowError:  # A schema may hold a number that MessagePack cannot.
        return len(msgspec.json.encode(payload))


class Preprocess:
    async def __init__(self, specs: list[ModelSpec]) -> None:  # type: ignore[misc]
        self._shelf = Shelf(specs, lambda spec: Preprocessor(load_model(spec)))
        self._limits = TimeLimits()
        tracing.provider()

    async def call(
        self, model: str, guest: ModelSpec | None, trace: tracing.Carrier, method: Method, *arguments: Any
    ) -> Any:
        """Run a method of the model's `Preprocessor`.

        Errors are returned, because Serve would log even a refusal with its traceback.
        """
        try:
            with tracing.span("Preprocess", trace):
                work = partial(getattr(await self._shelf.get(model, guest), method), *arguments)
                return await self._run(work, _size(arguments))
        except BatonError as error:
            return error
        except Exception:
            logger.exception("A request failed.")
            return BatonError("The server failed while preparing the prompt.")

    async def _run(self, work: Callable[[], Any], size: int) -> Any:
        if size <= _INLINE_BYTES:
            with suppress(TimeoutError):
                return self._limits.run(_INLINE_LIMIT_S, work)
        try:
            return await asyncio.to_thread(self._limits.run, seconds := 20 + size // 100_000, work)
        except TimeoutError:
            raise InvalidRequest(f"Preparing the prompt was cut off after {seconds} s.") from None
