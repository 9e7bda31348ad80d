"""The Preprocess deployment: one pool for all models."""

import asyncio
import logging
from collections.abc import Callable
from typing import TypeVar

import msgspec

from deployments.contracts.errors import BatonError
from deployments.contracts.model import ModelSpec
from deployments.contracts.prompt import Prompt, Tokenized
from deployments.contracts.request import Input, Request
from deployments.model.loading import load_model
from deployments.preprocess.preprocessor import Preprocessor

logger = logging.getLogger("ray.serve")

Result = TypeVar("Result")

_INLINE_BYTES = 16_000
"""A few milliseconds of work. Anything larger goes to a thread, so that it holds up no other request."""


def _is_small(payload: object) -> bool:
    try:
        return len(msgspec.msgpack.encode(payload)) <= _INLINE_BYTES
    except OverflowError:  # A schema may hold a number that MessagePack cannot.
        return False


async def _run(payload: object, work: Callable[[], Result]) -> Result | BatonError:
    """Errors are returned, because Serve would log even a refusal with its traceback."""
    try:
        return work() if _is_small(payload) else await asyncio.to_thread(work)
    except BatonError as error:
        return error
    except Exception:
        logger.exception("A request failed.")
        return BatonError("The server failed while preparing the prompt.")


class Preprocess:
    def __init__(self, specs: list[ModelSpec]) -> None:
        self._models = {spec.name: Preprocessor(load_model(spec)) for spec in specs}

    async def prepare(self, request: Request) -> Prompt | BatonError:
        return await _run(request, lambda: self._models[request.model].prepare(request))

    async def tokenize(
        self, model: str, item: Input, add_special_tokens: bool, spellings: bool
    ) -> Tokenized | BatonError:
        return await _run(item, lambda: self._models[model].tokenize(item, add_special_tokens, spellings))

    async def detokenize(self, model: str, token_ids: list[int]) -> str | BatonError:
        return await _run(token_ids, lambda: self._models[model].detokenize(token_ids))
