"""A model of vLLM on one GPU: a queue, chunked prefill, batched decoding and a prefix cache that evicts the oldest."""

from collections import deque
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from deployments.contracts.capacity import Capacity

USUAL_PROMPT = 85_000


class Timing(NamedTuple):
    """A step's seconds. The defaults are estimates, and not measurements of any GPU."""

    step: float = 6e-3
    context: float = 15e-9
    """For each token of context of a sequence that decodes."""
    prefill: float = 15e-6
    prefill_context: float = 0.7e-9
    """For each prefilled token, times the tokens before it."""

    def with_speeds(self, prefill_tokens_per_s: float | None, decode_tokens_per_s: float | None) -> "Timing":
        """Scale the times to the speeds that a lone request with a prompt of `USUAL_PROMPT` tokens gets."""
        prefill = decode = 1.0
        if prefill_tokens_per_s:
            prefill = 1 / prefill_tokens_per_s / (self.prefill + self.prefill_context * USUAL_PROMPT / 2)
        if decode_tokens_per_s:
            decode = 1 / decode_tokens_per_s / (self.step + self.context * USUAL_PROMPT)
        return Timing(self.step * decode, self.context * decode, self.prefill * prefill, self.prefill_context * prefill)


@dataclass(eq=False, slots=True)
class Request:
    history: Hashable
    """Requests with the same value share their first `shared` tokens."""
    prompt: int
    shared: int
    output: int
    cached: int = 0
    read: int = 0
    generated: int = 0

    @property
    def tokens(self) -> int:
        return self.prompt + self.output


class EngineModel:
    def __init__(self, capacity: Capacity, timing: Timing) -> None:
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self._capacity = capacity
        self._timing = timing
        self._idle: dict[Hashable, int] = {}
        """The cached tokens of each history that is not running, oldest first."""

    def step(self, longest_s: float) -> tuple[float, int, list[Request]]:
        """Run a step, or as many equal ones as `longest_s` allows.

        Return the seconds, the tokens that were generated, and the requests that got their first token.
        """
        timing = self._timing
        decoding = [request for request in self.running if request.generated]
        seconds = timing.step + timing.context * sum(request.prompt + request.generated for request in decoding)
        started, is_prefilling = [], False
        for request, chunk in self._chunks():
            is_prefilling = True
            seconds += chunk * (timing.prefill + timing.prefill_context * (request.read + chunk / 2))
            request.read += chunk
            if request.read == request.prompt:
                request.generated = 1
                started.append(request)
        if not self.running:
            return longest_s, 0, []
        steps = (
            1 if is_prefilling else max(min(int(longest_s / seconds), *(r.output - r.generated for r in decoding)), 1)
        )
        for request in decoding:
            request.generated += steps
        return steps * seconds, steps * len(decoding) + len(started), started

    def take_finished(self) -> list[Request]:
        finished = [request for request in self.running if request.generated >= request.output]
        for request in finished:
            self.running.remove(request)
            self._idle[request.history] = request.tokens
        return finished

    def _chunks(self) -> Iterator[tuple[Request, int]]:
        budget = self._capacity.batch_tokens
        request = next((request for request in self.running if not request.generated), None)
        while budget and (request := request or self._start()):
            yield request, (chunk := min(budget, request.prompt - request.read))
            budget, request = budget - chunk, None

    def _start(self) -> Request | None:
        if not self.waiting:
            return None
        free = self._capacity.tokens - sum(request.tokens for request in (*self.running, self.waiting[0]))
        if free < 0 and self.running:
            return None
        self.running.append(request := self.waiting.popleft())
        request.read = request.cached = min(request.shared, request.prompt - 1, self._idle.pop(request.history, 0))
        while self._idle and (over := sum(self._idle.values()) - free) > 0:
            oldest = next(iter(self._idle))
            self._idle[oldest] -= over  # A history is evicted from its end.
            if self._idle[oldest] <= 0:
                del self._idle[oldest]
        return request
