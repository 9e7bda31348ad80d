"""The Preprocess deployment: one pool for all models."""

import asyncio
import logging
from typing import Any, Literal

import msgspec

from deployments.contracts.errors import BatonError
from deployments.contracts.model import ModelSpec
from deployments.model.loading import load_model
from deployments.model.shelf import Shelf
from deployments.preprocess.preprocessor import Preprocessor
from deployments.telemetry import tracing

logger = logging.getLogger("ray.serve")

Method = Literal["prepare", "tokenize", "detokenize", "pieces"]

_INLINE_BYTES = 16_000
"""A few milliseconds of work. Anything larger goes to a thread, so that it holds up no other request."""


def _is_small(payload: object) -> bool:
    try:
        return len(msgspec.msgpack.encode(payload)) <= _INLINE_BYTES
    except OverflowError:  # A schema may hold a number that MessagePack cannot.
        return False


class Preprocess:
    async def __init__(self, specs: list[ModelSpec]) -> None:  # type: ignore[misc]
        self._shelf = Shelf(specs, lambda spec: Preprocessor(load_model(spec)))
        tracing.provider()

    async def call(
        self, model: str, guest: ModelSpec | None, trace: tracing.Carrier, method: Method, *arguments: Any
    ) -> Any:
        """Run a method of the model's `Preprocessor`.

        Errors are returned, because Serve would log even a refusal with its traceback.
        """
        try:
            with tracing.span("Preprocess", trace):
                work = getattr(await self._shelf.get(model, guest), method)
                return work(*arguments) if _is_small(arguments) else await asyncio.to_thread(work, *arguments)
        except BatonError as error:
            return error
        except Exception:
            logger.exception("A request failed.")
            return BatonError("The server failed while preparing the prompt.")
