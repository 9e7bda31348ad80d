"""The stages behind Ingress, as one object for the APIs to call."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TypeVar

from msgspec import Struct
from msgspec.structs import replace

from deployments.contracts.calls import Detokenized, DetokenizeRequest, Method, TokenizeRequest
from deployments.contracts.errors import Unavailable
from deployments.contracts.events import PostprocessItem
from deployments.contracts.prompt import Prompt, Tokenized
from deployments.contracts.request import Input, Request
from deployments.telemetry import metrics
from deployments.transport.channel import Sink
from deployments.transport.envelope import new_call
from deployments.transport.pool import ChannelPool, Deployment, OpenCall
from deployments.transport.resumable import ResumableCall
from serve_app.discovery.catalogue import Catalogue
from serve_app.errors import Starting
from serve_app.pipeline.preprocess import PreprocessClient
from serve_app.pipeline.stream import ReplyStream
from serve_app.telemetry import request_log

Result = TypeVar("Result", bound=Struct)


class Pipeline:
    def __init__(self, catalogue: Catalogue, preprocess: Deployment, postprocess: Deployment) -> None:
        self.catalogue = catalogue
        self.model = catalogue.find
        self.start_timeout_s: float | None = None
        self.max_queued = 1
        """How many requests may wait for a replica of one model, so that a starting model cannot fill this Ingress."""
        self._queued: Counter[str] = Counter()
        self._preprocess = PreprocessClient(preprocess)
        self._postprocess: ChannelPool[PostprocessItem] = ChannelPool(postprocess, PostprocessItem)

    def connect(self) -> None:
        self._preprocess.pool.start()
        self._postprocess.start()

    async def prepare(self, request: Request) -> Prompt:
        return await self._call_preprocess("prepare", request.model, request, Prompt)

    async def tokenize(self, model: str, item: Input, add_special_tokens: bool, spellings: bool) -> Tokenized:
        request = TokenizeRequest(item, add_special_tokens, spellings)
        return await self._call_preprocess("tokenize", model, request, Tokenized)

    async def detokenize(self, model: str, token_ids: list[int], with_pieces: bool) -> Detokenized:
        return await self._call_preprocess("detokenize", model, DetokenizeRequest(token_ids, with_pieces), Detokenized)

    @asynccontextmanager
    async def reply(self, prompt: Prompt, waits_for_start: bool = False) -> AsyncIterator[ReplyStream]:
        """The block is entered once the engine has accepted the prompt. Leaving it early cancels the generation.

        With `waits_for_start`, as for a background response, neither `max_queued` nor `start_timeout_s` applies.
        """
        if key := request_log.key():
            prompt = replace(prompt, affinity=replace(prompt.affinity, owner=key))
        model = prompt.model
        external_spec, trace = self.catalogue.external_spec(model), request_log.trace()
        request_id = request_log.request_id() or ""
        request_log.enter("queue", model)
        if self._queued[model] >= self.max_queued and not waits_for_start:
            raise Unavailable(f"The model is overloaded: {self.max_queued} requests wait for a replica.")

        def start(rest: Prompt, sink: Sink[PostprocessItem]) -> OpenCall[PostprocessItem]:
            attempt = new_call("reply", model, rest.without_repeats(), external_spec, trace, request_id)
            return self._postprocess.open(attempt, sink)

        reply = ReplyStream(prompt, lambda: call.cancel())
        timeout_s = self.catalogue.bases[model].resume_timeout_s
        call: ResumableCall[PostprocessItem] = ResumableCall(start, reply.remainder, reply, timeout_s)
        try:
            await self._wait_for_acceptance(reply, model, None if waits_for_start else self.start_timeout_s)
            yield reply
        finally:
            call.cancel()
            request_log.enter("ingress")

    async def _wait_for_acceptance(self, reply: ReplyStream, model: str, timeout_s: float | None) -> None:
        self._queued[model] += 1
        try:
            with metrics.QUEUED.labels(model).track_inprogress():
                async with asyncio.timeout(timeout_s):
                    await reply.accepted()
        except TimeoutError:
            raise Starting(f"No replica of {model!r} was ready within {timeout_s:g} s. One is starting.") from None
        finally:
            self._queued[model] -= 1

    async def _call_preprocess(self, method: Method, model: str, body: Struct, result_type: type[Result]) -> Result:
        external_spec = self.catalogue.external_spec(model)
        call = new_call(method, model, body, external_spec, request_log.trace(), request_log.request_id() or "")
        request_log.enter("preprocess", model)
        try:
            return await self._preprocess.call(call, body, result_type)
        finally:
            request_log.enter("ingress")
