"""The envelope of a reply that has `choices`: chunks, usage and the end of the stream."""

import time
import uuid
from abc import ABC, abstractmethod
from typing import Any, ClassVar

import msgspec

from deployments.contracts.errors import BatonError
from deployments.contracts.events import Batch, Finish, Usage
from deployments.contracts.prompt import Prompt
from serve_app.api.common.openai.fields import GenerationFields, StreamOptions
from serve_app.http.openai_errors import error_body
from serve_app.http.replies import around_hole
from serve_app.settings.application import Settings
from serve_app.telemetry import request_log

Fields = dict[str, Any]

_encode = msgspec.json.Encoder().encode


def _frame(payload: Fields) -> bytes:
    return b"data: " + _encode(payload) + b"\n\n"


class ChoicesWriter(ABC):
    id_prefix: ClassVar[str]
    chunk_object: ClassVar[str]
    whole_object: ClassVar[str]

    def __init__(self, body: GenerationFields, prompt: Prompt, settings: Settings) -> None:
        self.body = body
        self.prompt = prompt
        self.shows_token_ids = body.return_token_ids
        options = body.stream_options or StreamOptions()
        self._include_usage = options.include_usage or settings.force_include_usage or body.return_timings
        self._running_usage = self._include_usage and options.continuous_usage_stats
        self._usages = [Usage(sequence.prompt_length) for sequence in prompt.sequences]
        self._head: Fields = {
            "id": f"{self.id_prefix}-{body.request_id or uuid.uuid4().hex}",
            "object": self.chunk_object,
            "created": int(time.time()),
            "model": prompt.model,
        }

    @abstractmethod
    def chunk_choices(self, batch: Batch) -> list[Fields]:
        """The choice of each chunk that a batch gives."""

    @abstractmethod
    def whole_choice(self, batch: Batch) -> Fields:
        """A choice of an unstreamed reply, from all its batches joined."""

    def chunk(self, choice: Fields, **extra: Any) -> bytes:
        if self._include_usage:
            extra["usage"] = self._usage() if self._running_usage else None
        return _frame({**self._head, "choices": [choice], **extra})

    def form(self, choice: Fields) -> tuple[bytes, bytes] | None:
        """What stands before and after `HOLE` in the choice's chunk, if that is the same for every chunk."""
        if self._running_usage or self.shows_token_ids or self.prompt.decoding.logprobs is not None:
            return None
        return around_hole(self.chunk(choice))

    def write(self, batch: Batch) -> bytes:
        self._count(batch)
        return b"".join(map(self.chunk, self.chunk_choices(batch)))

    def close(self, error: BatonError | None) -> bytes:
        last = b""
        if error is not None:
            last = _frame(error_body(error))
        elif self._include_usage:
            last = _frame({**self._head, "choices": [], "usage": self._usage(), **self._timings()})
        return last + b"data: [DONE]\n\n"

    def whole(self, batches: list[Batch]) -> Fields:
        scored = self.prompt.decoding.logprobs is not None
        joined = [Batch(sequence.choice, [], [], [] if scored else None) for sequence in self.prompt.sequences]
        for batch in batches:
            self._count(batch)
            total = joined[batch.choice]
            total.token_ids += batch.token_ids
            total.events += batch.events
            if total.logprobs is not None:
                total.logprobs += batch.logprobs or []
        choices = [self.whole_choice(total) for total in joined]
        return {
            **self._head,
            "object": self.whole_object,
            "choices": choices,
            "usage": self._usage(),
            **self._timings(),
        }

    def choice(self, batch: Batch, logprobs: Fields | None, finish: Finish | None, **content: Any) -> Fields:
        """The fields that a choice has in both APIs, around its `content`."""
        choice = {"index": batch.choice, **content, "logprobs": logprobs, "finish_reason": finish and finish.reason}
        if finish is not None:
            choice["stop_reason"] = finish.stop
        if self.shows_token_ids:
            choice["token_ids"] = batch.token_ids
        return choice

    def _timings(self) -> Fields:
        entry = request_log.current.get()
        return {"timings": entry.stage_ms()} if entry and self.body.return_timings else {}

    def _count(self, batch: Batch) -> None:
        if finish := batch.finish:
            self._usages[batch.choice] = finish.usage
        else:
            self._usages[batch.choice].output_tokens += len(batch.token_ids)

    def _usage(self) -> Fields:
        prompts = self._usages[:: self.body.n]  # A prompt counts once, however many choices it has.
        prompt_tokens = sum(usage.prompt_tokens for usage in prompts)
        output_tokens = sum(usage.output_tokens for usage in self._usages)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": output_tokens,
            "total_tokens": prompt_tokens + output_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(usage.cached_tokens for usage in prompts)},
            "completion_tokens_details": {"reasoning_tokens": sum(usage.reasoning_tokens for usage in self._usages)},
        }
