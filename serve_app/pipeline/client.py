"""The stages as the APIs see them."""

import asyncio
import logging
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any, cast

from msgspec.structs import replace

from deployments.contracts.asks import Ask, Method
from deployments.contracts.errors import BatonError, Unavailable
from deployments.contracts.events import Batch, PostprocessItem
from deployments.contracts.model import ModelSpec
from deployments.contracts.prompt import Prompt, Tokenized
from deployments.contracts.request import Input, Request
from deployments.contracts.steps import Accepted
from deployments.telemetry import metrics
from deployments.transport.relay import Address, Frames, Receiver
from deployments.transport.resumable import ResumableCall
from serve_app.discovery.catalogue import Catalogue
from serve_app.errors import Starting
from serve_app.pipeline import preprocess as asking
from serve_app.telemetry import request_log

logger = logging.getLogger("ray.serve")

PREPARE_TIMEOUTS_S = (30, 120, 360)
"""For each attempt. The first finds a frozen replica, and the last outlasts the largest body."""
MAX_BACKLOG = 100_000
"""How many tokens and log-probabilities may wait for a client. No back-pressure reaches the engine."""


class ReplyStream:
    """One request's batches of events, gathered until its writer takes them."""

    def __init__(self, prompt: Prompt, cancel: Callable[[], None]) -> None:
        self._prompt = prompt
        self._cancel = cancel
        self._token_ids = {sequence.choice: list(sequence.generated_ids) for sequence in prompt.sequences}
        """Of the choices that have not ended."""
        self._batches: list[Batch] = []
        self._backlog = 0
        self._accepted = False
        self._ended = False
        self._error: BatonError | None = None
        self._waiter: asyncio.Future[None] | None = None
        self._loop = asyncio.get_running_loop()
        self._log = request_log.current.get()

    def rest(self) -> Prompt:
        """What another Postprocess replica needs to go on."""
        open_ones = (sequence for sequence in self._prompt.sequences if sequence.choice in self._token_ids)
        return replace(
            self._prompt, sequences=[replace(s, generated_ids=list(self._token_ids[s.choice])) for s in open_ones]
        )

    def put(self, item: PostprocessItem) -> None:
        if isinstance(item, Accepted):
            self._accepted = True
            if self._log:
                self._log.add_prompt(self._prompt, item.replica)
        else:
            self._batches.append(item)
            self._token_ids[item.choice] += item.token_ids
            if finish := item.finish:
                del self._token_ids[item.choice]
            if self._log:
                self._log.add_batch(item, finish)
            self._backlog += len(item.token_ids) + (sum(1 + len(e.top) for e in item.logprobs) if item.logprobs else 0)
            if self._backlog > MAX_BACKLOG:
                self._batches.clear()
                self._cancel()
                self.end(Unavailable("The reply was cancelled, because the client did not read it."))
        self.wake()

    def end(self, error: BatonError | None) -> None:
        self._ended, self._error = True, error
        self.wake()

    def wake(self) -> None:
        """Make a waiting `take` return."""
        if (waiter := self._waiter) is not None and not waiter.done():
            waiter.set_result(None)

    async def accepted(self) -> None:
        while not self._accepted:
            if self._error is not None:
                raise self._error
            await self._change()

    def _change(self) -> asyncio.Future[None]:
        self._waiter = self._loop.create_future()
        return self._waiter

    async def take(self) -> list[Batch] | None:
        """Whatever has gathered, which may be nothing. None at the end. A failure is raised after the last batch."""
        if not self._batches and not self._ended:
            await self._change()
        batches, self._batches, self._backlog = self._batches, [], 0
        if batches or not self._ended:
            return batches
        if self._error is not None:
            raise self._error
        return None


class Pipeline:
    def __init__(
        self,
        catalogue: Catalogue,
        preprocess: asking.Call,
        reply: Callable[[Address, Prompt, ModelSpec | None], Frames],
    ) -> None:
        self.catalogue = catalogue
        self.model = catalogue.find
        self.start_timeout_s: float | None = None
        self.max_queued = 1
        """For each model, so that one which is starting cannot fill this replica."""
        self._queued: Counter[str] = Counter()
        self._asker = asking.Asker(preprocess)
        self._reply = reply
        self._receiver: Receiver[PostprocessItem] = Receiver(PostprocessItem)

    async def prepare(self, request: Request) -> Prompt:
        return cast(Prompt, await self._ask(request.model, "prepare", request))

    async def tokenize(self, model: str, item: Input, add_special_tokens: bool, spellings: bool) -> Tokenized:
        return cast(Tokenized, await self._ask(model, "tokenize", item, add_special_tokens, spellings))

    async def detokenize(self, model: str, token_ids: list[int]) -> str:
        return cast(str, await self._ask(model, "detokenize", token_ids))

    async def pieces(self, model: str, token_ids: list[int]) -> list[tuple[str, bool]]:
        return cast(list[tuple[str, bool]], await self._ask(model, "pieces", token_ids))

    @asynccontextmanager
    async def reply(self, prompt: Prompt, waits_for_start: bool = False) -> AsyncIterator[ReplyStream]:
        """Entered once the engine has accepted the prompt. Leaving early cancels the generation."""
        external = self.catalogue.external(prompt.model)
        request_log.enter("queue", prompt.model)
        if self._queued[prompt.model] >= self.max_queued and not waits_for_start:
            raise Unavailable(f"The model is overloaded: {self.max_queued} requests wait for a replica.")
        reply = ReplyStream(replace(prompt, trace=request_log.trace()), lambda: call.cancel())
        timeout_s = self.catalogue.bases[prompt.model].resume_timeout_s
        call: ResumableCall[PostprocessItem] = ResumableCall(
            self._receiver, lambda address, sent: self._reply(address, sent, external), reply.rest, reply, timeout_s
        )
        try:
            with metrics.QUEUED.labels(prompt.model).track_inprogress():
                async with self._starting(prompt.model, waits_for_start):
                    await reply.accepted()
            yield reply
        finally:
            call.cancel()
            request_log.enter("ingress")

    @asynccontextmanager
    async def _starting(self, model: str, waits_for_start: bool) -> AsyncIterator[None]:
        self._queued[model] += 1
        try:
            async with asyncio.timeout(None if waits_for_start else self.start_timeout_s):
                yield
        except TimeoutError:
            raise Starting(
                f"No replica of {model!r} was ready within {self.start_timeout_s:g} s. One is starting."
            ) from None
        finally:
            self._queued[model] -= 1

    async def _ask(self, model: str, method: Method, *arguments: Any) -> Any:
        ask = Ask(model, self.catalogue.external(model), request_log.trace(), method, arguments)
        request_log.enter("preprocess", model)
        try:
            for timeout_s in PREPARE_TIMEOUTS_S:
                try:
                    async with asyncio.timeout(timeout_s):
                        result = await self._asker.ask(ask)
                except Exception as error:
                    logger.warning("A call to Preprocess failed: %s", type(error).__name__)
                    await asyncio.sleep(0.1)
                    continue
                if isinstance(result, BatonError):
                    raise result
                return result
            raise Unavailable("No replica could prepare the prompt.")
        finally:
            request_log.enter("ingress")
