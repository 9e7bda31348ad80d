"""The stages behind Ingress, as one object for the APIs to call."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Collection
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any, TypeGuard, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from deployments.contracts.calls import Detokenized, DetokenizeRequest, Method, Pixels, PixelsRequest, TokenizeRequest
from deployments.contracts.errors import InvalidRequest, MissingMedia, Unavailable
from deployments.contracts.events import PostprocessItem, Usage
from deployments.contracts.media import Sources
from deployments.contracts.model import ModelSpec, Task
from deployments.contracts.prompt import Prompt, Tokenized
from deployments.contracts.request import Conversation, Input, Request, media_of
from deployments.runtime.lanes import Lanes, is_over_share
from deployments.telemetry import metrics
from deployments.transport.channel import Sink
from deployments.transport.envelope import new_call
from deployments.transport.pool import ChannelPool, Deployment, OpenCall
from deployments.transport.resumable import Cancellable, ResumableCall
from serve_app.access.control import Access
from serve_app.discovery.catalogue import Catalogue
from serve_app.errors import NotPermitted, RateLimited, Starting
from serve_app.hooks.steps import Hooks
from serve_app.pipeline.media import for_model, supplier, with_sources
from serve_app.pipeline.media_urls import MediaFetcher
from serve_app.pipeline.meter import Meter
from serve_app.pipeline.pixels import CallWithImages
from serve_app.pipeline.preprocess import PreprocessClient, conversation_key
from serve_app.pipeline.review import ReviewedStream
from serve_app.pipeline.stream import ReplyStream
from serve_app.settings.application import MediaUrls
from serve_app.settings.sharing import MAX_PRIORITY
from serve_app.telemetry import request_log
from serve_app.telemetry.capture import PromptReady, Round

Result = TypeVar("Result", bound=Struct)
Computed = TypeVar("Computed")
Charge = Callable[[str, str, int, Usage], None]
"""Takes a key's name, a model's, a number of requests and their tokens."""

_TASKS = {
    "generate": "generates text, as on /v1/chat/completions",
    "embed": "embeds texts, on /v1/embeddings",
    "rank": "ranks pairs of texts, on /v1/rerank and /score",
}
MAX_SHARED_ECHO = 2**18
MAX_SHARED_SCORES = 2**16


class Pipeline:
    def __init__(
        self,
        catalogue: Catalogue,
        preprocess: Deployment,
        postprocess: Deployment,
        media_urls: MediaUrls,
        access: Access,
        charge: Charge,
        hooks: Hooks,
    ) -> None:
        self._hooks = hooks
        self._access = access
        self._charge = charge
        self._lanes = Lanes(1)
        self._fetcher = MediaFetcher(media_urls)
        self.catalogue = catalogue
        self.start_timeout_s: float | None = None
        self.max_queued = 1
        """How many requests may wait for a replica of one model, so that a starting model cannot fill this Ingress."""
        self._queued: dict[str, Counter[str | None]] = defaultdict(Counter)
        self._preprocess = PreprocessClient(preprocess)
        self._postprocess: ChannelPool[PostprocessItem] = ChannelPool(postprocess, PostprocessItem)

    def connect(self) -> None:
        self._preprocess.pool.start()
        self._postprocess.start()

    def model(self, name: str | None, task: Task | None = "generate") -> ModelSpec:
        """The model of this name, if the current request's key may use it and it can do the task."""
        if not self.may_use(spec := self.catalogue.find(name, task)):
            raise NotPermitted(f"This key may not use the model {spec.name!r}.", "model")
        if task and spec.task != task:
            raise InvalidRequest(f"The model {spec.name!r} cannot {task}. It {_TASKS[spec.task]}.", "model")
        return spec

    def may_use(self, spec: ModelSpec) -> bool:
        return self._access.policies.may_use_model(request_log.key(), spec.name)

    async def in_thread(self, work: Callable[..., Computed], *arguments: Any) -> Computed:
        """For work that grows with a request. It waits only for that of its own key."""
        return await self._lanes.in_thread(self._tenant(), work, *arguments)

    async def prepare(self, request: Request) -> Prompt:
        if self._hooks.before:
            request = await self._hooks.changed(request)
        if (decoding := self._access.policies.confined(request_log.key(), request.decoding)) is not request.decoding:
            request = replace(request, decoding=decoding)
        prompt = await self._prepare(request)
        if prompt.shows_itself and self._tenant():
            _check_echo(prompt)
        await request_log.reserve(sum(sequence.prompt_length for sequence in prompt.sequences[:: request.n]))
        return prompt

    async def _prepare(self, request: Request) -> Prompt:
        if not _has_media(item := request.inputs[0]):
            return await self._call_preprocess("prepare", request.model, request, Prompt)
        prompt, sources = await self._call_with_media(
            "prepare", request.model, item, lambda conversation: replace(request, inputs=[conversation]), Prompt
        )
        files = {image.media.key: sources.files[image.media.key] for image in prompt.images}
        return replace(prompt, sources=Sources(files, sources.route)) if files else prompt

    async def tokenize(self, model: str, item: Input, add_special_tokens: bool, spellings: bool) -> Tokenized:
        def body(given: Input) -> TokenizeRequest:
            return TokenizeRequest(given, add_special_tokens, spellings)

        if _has_media(item):
            tokenized, _ = await self._call_with_media("tokenize", model, item, body, Tokenized)
        else:
            tokenized = await self._call_preprocess("tokenize", model, body(item), Tokenized)
        await request_log.reserve(len(tokenized.token_ids))
        return tokenized

    async def detokenize(self, model: str, token_ids: list[int], with_pieces: bool) -> Detokenized:
        await request_log.reserve(len(token_ids))
        return await self._call_preprocess("detokenize", model, DetokenizeRequest(token_ids, with_pieces), Detokenized)

    @asynccontextmanager
    async def reply(
        self, prompt: Prompt, waits_for_start: bool = False, has_output: bool = True
    ) -> AsyncIterator[ReplyStream]:
        """The block is entered once the engine has accepted the prompt. Leaving it early cancels the generation.

        With `waits_for_start`, as for a background response, neither `max_queued` nor `start_timeout_s` applies.
        Without `has_output`, the tokens are thrown away and not charged.
        """
        key, tenant, quotas = request_log.key(), self._tenant(), self._access.quotas
        entry, spec = request_log.current.get(), self.catalogue.bases.get(prompt.model)
        is_spare = bool(entry and entry.line.batch)
        generates = not (spec and spec.pooling)
        has_choices = generates and not is_spare
        if key or is_spare:
            weight, limit = self._access.policies.of(key).weight if tenant else None, quotas.limit(key)
            affinity = replace(prompt.affinity, owner=key or None, weight=weight, is_spare=is_spare)
            prompt = replace(prompt, affinity=replace(affinity, max_sequences=limit) if has_choices else affinity)
        if is_spare:
            prompt, waits_for_start = replace(prompt, decoding=replace(prompt.decoding, priority=MAX_PRIORITY)), True
        if adapter := self.catalogue.loaded_adapters.get(prompt.model):
            prompt = replace(prompt, adapter=adapter)
        if sources := prompt.sources:
            prompt = replace(prompt, sources=None)
        model = prompt.model
        external_spec, trace = self.catalogue.external_spec(model), request_log.trace()
        request_id = request_log.request_id() or ""
        request_log.enter("queue", model)
        captured = _captured(prompt)
        if not waits_for_start:
            self._check_queue(model, tenant)

        def start(rest: Prompt, sink: Sink[PostprocessItem]) -> OpenCall[PostprocessItem]:
            attempt = new_call(
                "reply", self.catalogue.known_as(model), rest.without_repeats(), external_spec, trace, request_id
            )
            return self._postprocess.open(attempt, sink)

        meter = Meter(prompt, partial(self._charge_request, entry, model), has_output)
        is_reviewed = self._hooks.after and has_output and generates
        stream: Callable[..., ReplyStream] = partial(ReviewedStream, self._hooks) if is_reviewed else ReplyStream
        reply = stream(prompt, lambda: call.cancel(), meter, captured)
        timeout_s = self.catalogue.bases[model].resume_timeout_s
        begin: Callable[[Prompt, Sink[PostprocessItem]], Cancellable] = start
        if sources:
            begin = partial(CallWithImages, start, reply.remainder, partial(self._pixels, prompt, sources))
        call: ResumableCall[PostprocessItem] = ResumableCall(begin, reply.remainder, reply, timeout_s)
        if more_choices := (len(prompt.sequences) - 1) * has_choices:
            quotas.add_choices(key, more_choices)
        try:
            await self._wait_for_acceptance(reply, model, None if waits_for_start else self.start_timeout_s)
            yield reply
        finally:
            call.cancel()
            reply.close()
            if more_choices:
                quotas.add_choices(key, -more_choices)
            request_log.enter("ingress")

    def _tenant(self) -> str | None:
        return self._access.policies.tenant(request_log.key())

    def _charge_request(self, entry: request_log.Entry | None, model: str, usage: Usage) -> None:
        """A background response or a batch's line may run on several replicas, so it is charged when it is stored."""
        if entry and entry.line.batch:
            entry.uncharged.append(usage)
        elif entry and entry.line.method != request_log.BACKGROUND:
            self._charge(entry.line.key, model, int(not entry.is_charged), usage)
            entry.is_charged = True

    def _check_queue(self, model: str, tenant: str | None) -> None:
        if (total := self._queued[model].total()) >= self.max_queued:
            raise Unavailable(f"The model is overloaded: {self.max_queued} requests wait for a replica.")
        if tenant and is_over_share(self._queued[model][tenant], total, self.max_queued):
            raise RateLimited("This key has its share of the requests that may wait for a replica of this model.")

    async def _wait_for_acceptance(self, reply: ReplyStream, model: str, timeout_s: float | None) -> None:
        self._queued[model][tenant := self._tenant()] += 1
        try:
            with metrics.QUEUED.labels(model).track_inprogress():
                async with asyncio.timeout(timeout_s):
                    await reply.accepted()
        except TimeoutError:
            raise Starting(f"No replica of {model!r} was ready within {timeout_s:g} s. One is starting.") from None
        finally:
            self._queued[model][tenant] -= 1

    async def _call_with_media(
        self,
        method: Method,
        model: str,
        given: Conversation,
        body_of: Callable[[Conversation], Struct],
        result_type: type[Result],
    ) -> tuple[Result, Sources]:
        conversation = await for_model(given, self.catalogue.find(model), self._fetcher)
        files = {media.key: media.source or "" for media in media_of(conversation.messages)}
        sources = Sources(files, conversation_key(body_of(conversation)))

        def call(keys: Collection[str]) -> Awaitable[Result]:
            body = body_of(with_sources(conversation, files, keys))
            return self._call_preprocess(method, model, body, result_type, sources.route)

        return await _supplying(call, files), sources

    async def _pixels(self, prompt: Prompt, sources: Sources, wanted: Collection[str]) -> dict[str, bytes]:
        def call(keys: Collection[str]) -> Awaitable[Pixels]:
            supplied = supplier(sources.files, keys)
            body = PixelsRequest([replace(i, media=supplied(i.media)) for i in prompt.images if i.key in wanted])
            external_spec = self.catalogue.external_spec(prompt.model)
            packed = new_call(
                "pixels", self.catalogue.known_as(prompt.model), body, external_spec, {}, "", prompt.affinity.tenant
            )
            return self._preprocess.call(packed, body, Pixels, sources.route)

        return (await _supplying(call, sources.files)).by_key

    async def _call_preprocess(
        self, method: Method, model: str, body: Struct, result_type: type[Result], route: int | None = None
    ) -> Result:
        external_spec = self.catalogue.external_spec(model)
        call = new_call(
            method,
            self.catalogue.known_as(model),
            body,
            external_spec,
            request_log.trace(),
            request_log.request_id() or "",
            self._tenant(),
        )
        request_log.enter("preprocess", model)
        try:
            return await self._preprocess.call(call, body, result_type, route)
        finally:
            request_log.enter("ingress")


def _check_echo(prompt: Prompt) -> None:
    """An echo passes through each stage in one piece, and all other streams wait meanwhile."""
    tokens, alternatives = sum(sequence.prompt_length for sequence in prompt.sequences), prompt.prompt_alternatives
    limit = MAX_SHARED_ECHO if alternatives is None else MAX_SHARED_SCORES // (1 + max(alternatives, 1))
    if tokens > limit:
        raise InvalidRequest(f"With these `logprobs`, a request to a shared server can echo {limit:,} tokens.", "echo")


def _captured(prompt: Prompt) -> Round | None:
    if (entry := request_log.current.get()) is None or entry.capture is None:
        return None
    entry.capture.rounds.append(captured := Round(prompt))
    if not entry.capture.generates:
        raise PromptReady("Only the prompt was asked for.")
    return captured


def _has_media(item: Input) -> TypeGuard[Conversation]:
    return isinstance(item, Conversation) and any(message.parts for message in item.messages)


async def _supplying(call: Callable[[Collection[str]], Awaitable[Result]], all_keys: Collection[str]) -> Result:
    """Call without any file, then with those that the replica lacks, and if another one answers that, with all."""
    try:
        return await call(())
    except MissingMedia as missing:
        keys = missing.keys
    with suppress(MissingMedia):
        return await call(keys)
    return await call(all_keys)
