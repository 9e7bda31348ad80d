"""The stages as the APIs see them."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from fnmatch import fnmatchcase
from typing import TypeVar

from deployments.contracts.errors import BatonError, InvalidRequest, ModelNotFound, Unavailable
from deployments.contracts.events import Batch, PostprocessItem
from deployments.contracts.model import ModelSpec
from deployments.contracts.prompt import Prompt, Tokenized
from deployments.contracts.request import Input, Request
from deployments.contracts.steps import Accepted
from deployments.relay import Address, Frames, Receiver
from serve_app import request_log

logger = logging.getLogger("ray.serve")

Result = TypeVar("Result")

MAX_BACKLOG = 100_000
"""How many tokens and log-probabilities may wait for a client. No back-pressure reaches the engine."""


class Reply:
    """One request's batches of events, gathered until its writer takes them."""

    def __init__(self, cancel: Callable[[], None]) -> None:
        self._cancel = cancel
        self._batches: list[Batch] = []
        self._backlog = 0
        self._accepted = False
        self._ended = False
        self._error: BatonError | None = None
        self._changed = asyncio.Event()
        self._log = request_log.current.get()

    def put(self, item: PostprocessItem) -> None:
        if isinstance(item, Accepted):
            self._accepted = True
        else:
            self._batches.append(item)
            if self._log:
                self._log.add_batch(item)
            self._backlog += len(item.token_ids) + (sum(1 + len(e.top) for e in item.logprobs) if item.logprobs else 0)
            if self._backlog > MAX_BACKLOG:
                self._batches.clear()
                self._cancel()
                self.end(Unavailable("The reply was cancelled, because the client did not read it."))
        self._changed.set()

    def end(self, error: BatonError | None) -> None:
        self._ended, self._error = True, error
        self._changed.set()

    def wake(self) -> None:
        """Make a waiting `take` return."""
        self._changed.set()

    async def accepted(self) -> None:
        while not self._accepted:
            if self._error is not None:
                raise self._error
            await self._change()

    async def _change(self) -> None:
        self._changed.clear()
        await self._changed.wait()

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


class Graph:
    def __init__(
        self,
        specs: list[ModelSpec],
        *,
        prepare: Callable[[Request], Awaitable[Prompt | BatonError]],
        tokenize: Callable[[str, Input, bool, bool], Awaitable[Tokenized | BatonError]],
        detokenize: Callable[[str, list[int]], Awaitable[str | BatonError]],
        reply: Callable[[Address, Prompt], Frames],
        is_ready: Callable[[], Awaitable[bool]],
    ) -> None:
        self.models = {spec.name: spec for spec in specs}
        named = [(spec.name, spec) for spec in specs] + [(alias, spec) for spec in specs for alias in spec.aliases]
        self.names = {name: spec for name, spec in named if "*" not in name or name in self.models}
        """The models' own names, and then their aliases."""
        self._patterns = [(name, spec) for name, spec in named if name not in self.names]
        self.is_ready = is_ready
        self._prepare = prepare
        self._tokenize = tokenize
        self._detokenize = detokenize
        self._reply = reply
        self._receiver: Receiver[PostprocessItem] = Receiver(PostprocessItem)

    def model(self, name: str | None) -> ModelSpec:
        """The model that a request names. While only one is served, it need not name it."""
        if name in self.names:
            return self.names[name]
        if not name and len(self.models) == 1:
            return next(iter(self.models.values()))
        served = ", ".join(map(repr, self.models))
        if not name:
            raise InvalidRequest(f"`model` is required, since several are served: {served}.", "model")
        for pattern, spec in self._patterns:
            if fnmatchcase(name, pattern):
                return spec
        raise ModelNotFound(f"The model {name[:200]!r} does not exist. This server has {served}.", "model")

    async def prepare(self, request: Request) -> Prompt:
        return await _answer(self._prepare(request))

    async def tokenize(self, model: str, item: Input, add_special_tokens: bool, spellings: bool) -> Tokenized:
        return await _answer(self._tokenize(model, item, add_special_tokens, spellings))

    async def detokenize(self, model: str, token_ids: list[int]) -> str:
        return await _answer(self._detokenize(model, token_ids))

    @asynccontextmanager
    async def reply(self, prompt: Prompt) -> AsyncIterator[Reply]:
        """Entered once the engine has accepted the prompt. Leaving early cancels the generation."""
        if log := request_log.current.get():
            log.add_prompt(prompt)
        reply = Reply(lambda: self._receiver.cancel(key))
        key: int = self._receiver.open(self._reply, prompt, reply)
        try:
            await reply.accepted()
            yield reply
        finally:
            self._receiver.cancel(key)


async def _answer(call: Awaitable[Result | BatonError]) -> Result:
    try:
        result = await call
    except Exception as error:
        logger.warning("A call to Preprocess failed: %r", error)
        raise Unavailable("No replica could prepare the prompt.") from None
    if isinstance(result, BatonError):
        raise result
    return result
