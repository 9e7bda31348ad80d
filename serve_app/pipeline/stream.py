"""A reply's events on their way from Postprocess to the API that writes them."""

import asyncio
import time
from collections.abc import Callable
from copy import copy

from msgspec.structs import replace

from deployments.contracts.errors import BatonError, Unavailable
from deployments.contracts.events import Batch, PostprocessItem
from deployments.contracts.prompt import Prompt
from deployments.contracts.steps import Accepted
from deployments.transport.remainder import remainder
from serve_app.pipeline.meter import Meter
from serve_app.telemetry import request_log
from serve_app.telemetry.capture import Round

MAX_BACKLOG = 100_000
"""How many tokens and log-probabilities may wait for a client. No back-pressure reaches the engine."""


class ReplyStream:
    """One request's batches of events, gathered until its writer takes them."""

    def __init__(self, prompt: Prompt, cancel: Callable[[], None], meter: Meter, captured: Round | None) -> None:
        self._prompt = prompt
        self._cancel = cancel
        self._token_ids = {sequence.choice: list(sequence.generated_ids) for sequence in prompt.sequences}
        """The tokens so far of each choice that has not ended."""
        self._batches: list[Batch] = []
        self._backlog = 0
        self._meter = meter
        self._captured = captured
        self._arrived_tokens = self._taken_tokens = 0
        self._with_usage: list[Batch] = []
        """Those of the batches that begin or end a choice."""
        self._cached: dict[int, int] = {}
        self._began: float | None = None
        self._accepted = self._was_held = False
        self._ended = False
        self._error: BatonError | None = None
        self._waiter: asyncio.Future[None] | None = None
        self._loop = asyncio.get_running_loop()
        self._log = request_log.current.get()

    def remainder(self) -> Prompt:
        """The prompt of the first call, and after that what another Postprocess replica needs to resume the reply."""
        open_ones = (sequence for sequence in self._prompt.sequences if sequence.choice in self._token_ids)
        sequences = [replace(s, generated_ids=list(self._token_ids[s.choice])) for s in open_ones]
        if self._began is None:
            self._began = time.monotonic()
            return self._prompt
        waited_s = time.monotonic() - self._began if sequences == self._prompt.sequences else None
        if waited_s and self._was_held and self._log:
            self._log.add_hold(waited_s)  # The next call reports only its own part.
        return remainder(self._prompt, sequences, waited_s)

    def put(self, item: PostprocessItem) -> None:
        if isinstance(item, Accepted):
            self._accepted, self._was_held = True, item.is_held
            if self._log:
                self._log.add_prompt(self._prompt, item)
        elif item.work_us and not item.events:
            if self._log:
                self._log.add_hold(item.work_us / 1e6)
        else:
            self._batches.append(item)
            self._token_ids[item.choice] += item.token_ids
            self._arrived_tokens += len(item.token_ids)
            if (finish := item.finish) or item.prompt_usage:
                self._add_usage(item)
            if self._captured:
                self._captured.add(item)
            if self._log:
                self._log.add_batch(item, finish)
            self._backlog += len(item.token_ids) + (sum(1 + len(e.top) for e in item.logprobs) if item.logprobs else 0)
            if self._backlog > MAX_BACKLOG:
                self._batches, self._with_usage, self._arrived_tokens = [], [], self._taken_tokens
                self._cancel()
                self.end(Unavailable("The reply was cancelled, because the client did not read it."))
        self.wake()

    def _add_usage(self, batch: Batch) -> None:
        self._with_usage.append(batch)
        if batch.prompt_usage:
            self._cached[batch.choice] = batch.prompt_usage.cached_tokens
        if finish := batch.finish:
            del self._token_ids[batch.choice]
            # A Postprocess replica that took the reply over does not know this.
            finish.usage.cached_tokens = self._cached.pop(batch.choice, finish.usage.cached_tokens)

    def close(self) -> None:
        """Charges for the choices that have not ended."""
        self._meter.settle(self._taken_tokens)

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
                raise copy(self._error)  # Or its traceback would hold the prompt in a reference cycle.
            await self._change()

    def _change(self) -> asyncio.Future[None]:
        self._waiter = self._loop.create_future()
        return self._waiter

    async def take(self) -> list[Batch] | None:
        """Return the batches that have arrived, possibly none, or None at the end. A failure is raised after them."""
        if not self._batches and not self._ended:
            await self._change()
        batches, self._batches, self._backlog = self._batches, [], 0
        self._taken_tokens = self._arrived_tokens
        if self._with_usage:
            self._meter.add(self._with_usage, self._taken_tokens)
            self._with_usage = []
        if batches or not self._ended:
            return batches
        if self._error is not None:
            raise copy(self._error)
        return None
