"""A Preprocess replica without Ray. It serves Ingress's calls, and lets no slow one hold up the others."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from msgspec import Raw, Struct

from deployments.contracts.calls import (
    SMALL_CALL_BYTES,
    Detokenized,
    DetokenizeRequest,
    Pixels,
    PixelsRequest,
    TokenizeRequest,
)
from deployments.contracts.errors import InvalidRequest
from deployments.contracts.model import ModelSpec
from deployments.contracts.prompt import Prompt, Tokenized
from deployments.contracts.request import Request
from deployments.model.cache import ModelCache
from deployments.model.loading import Model, load_model
from deployments.preprocess.preprocessor import Preprocessor
from deployments.runtime.deadline import deadline
from deployments.runtime.lanes import Lanes
from deployments.transport.envelope import Call, pack, unpack
from deployments.transport.server import ChannelServer, Handler
from deployments.transport.slots import Limits

Body = TypeVar("Body", bound=Struct)

_INLINE_LIMIT_S = 0.1


def _preprocessor(model: Model) -> Preprocessor:
    if not model.spec.pooling:
        return Preprocessor(model)
    from deployments.preprocess.pooling import PoolingPreprocessor  # Its library is not that of every model.

    return PoolingPreprocessor(model)


def _prepare(preprocessor: Preprocessor, request: Request) -> Prompt:
    return preprocessor.prepare(request).without_repeats()


def _tokenize(preprocessor: Preprocessor, request: TokenizeRequest) -> Tokenized:
    return preprocessor.tokenize(request.input, request.add_special_tokens, request.with_spellings)


def _detokenize(preprocessor: Preprocessor, request: DetokenizeRequest) -> Detokenized:
    token_ids = request.token_ids
    return Detokenized(
        preprocessor.detokenize(token_ids), preprocessor.pieces(token_ids) if request.with_pieces else None
    )


def _pixels(preprocessor: Preprocessor, request: PixelsRequest) -> Pixels:
    return Pixels(preprocessor.media.pixels(request.images))


class PreprocessStage:
    def __init__(
        self,
        specs: list[ModelSpec],
        load: Callable[[ModelSpec], Model] = load_model,
        limits: Callable[[], Limits] = Limits,
    ) -> None:
        self._preprocessors = ModelCache(specs, lambda spec: _preprocessor(load(spec)))
        self._inline = asyncio.Lock()
        self._inline_lanes, self._thread_lanes = Lanes(1), Lanes(2)
        handlers = {
            "prepare": self._handler(Request, _prepare),
            "tokenize": self._handler(TokenizeRequest, _tokenize),
            "detokenize": self._handler(DetokenizeRequest, _detokenize),
            "pixels": self._handler(PixelsRequest, _pixels),
        }
        self.server = ChannelServer("Preprocess", handlers, limits)

    def _handler(self, body_type: type[Body], method: Callable[[Preprocessor, Body], Struct]) -> Handler:
        async def handle(call: Call, send: Callable[[Any], None]) -> None:
            preprocessor = await self._preprocessors.get(call.model, call.external_spec)

            def work(limit_s: float) -> Raw:
                with deadline(limit_s):
                    return pack(method(preprocessor, unpack(call.body, body_type)))

            await self._run(work, len(call.body), call.tenant, send)

        return handle

    async def _run(
        self, work: Callable[[float], Raw], size: int, tenant: str | None, send: Callable[[Raw], None]
    ) -> None:
        """A small call runs on the event loop, which is cheaper. If it proves slow, it starts again in a thread."""
        if size <= SMALL_CALL_BYTES:
            async with self._inline_lanes.of(tenant), self._inline:
                await asyncio.sleep(0)  # With the lock, this lets results and heartbeats leave between two calls.
                with suppress(TimeoutError):
                    send(work(_INLINE_LIMIT_S))
                    return
        try:
            send(await self._thread_lanes.in_thread(tenant, work, limit_s := 20 + size // 100_000))
        except TimeoutError:
            raise InvalidRequest(f"Preparing the prompt was cut off after {limit_s} s.") from None
