"""The base of the writers whose replies have `choices`: Chat Completions and Completions."""

import time
import uuid
from abc import ABC, abstractmethod
from typing import Any, ClassVar

from deployments.contracts.errors import BatonError
from deployments.contracts.events import Batch, Echo, Finish, PartDelta, Usage
from deployments.contracts.prompt import Prompt
from serve_app.api.common.openai.fields import GenerationFields
from serve_app.events import PLACEHOLDER, UNNAMED, ApiEvent, Fields, encode_json, fields_of, split_at_placeholder
from serve_app.http.openai_errors import error_body
from serve_app.settings.application import Settings
from serve_app.telemetry import request_log


class ChoicesWriter(ABC):
    """Writes what the two APIs share: the envelope of each chunk, the usage and the end of the stream."""

    ends_with_done: ClassVar[bool] = True
    id_prefix: ClassVar[str]
    chunk_object: ClassVar[str]
    whole_object: ClassVar[str]

    def __init__(self, body: GenerationFields, prompt: Prompt, settings: Settings) -> None:
        self.body = body
        self.prompt = prompt
        self.shows_token_ids = body.return_token_ids
        options = body.stream_options if body.stream else None
        self._include_usage = (
            bool(options and options.include_usage) or settings.force_include_usage or body.return_timings
        )
        self._running_usage = self._include_usage and bool(options and options.continuous_usage_stats)
        self._usages = [Usage(sequence.prompt_length) for sequence in prompt.sequences]
        self._echoes: dict[int, Echo] = {}
        self._templates: dict[int, tuple[bytes, bytes] | None] = {}
        """For each choice, the JSON around more text in its open part. None if its chunks differ in more than text."""
        self._head: Fields = {
            "id": request_log.note_id(f"{self.id_prefix}-{body.request_id or uuid.uuid4().hex}", is_reply=True),
            "object": self.chunk_object,
            "created": int(time.time()),
            "model": prompt.model,
        }

    @abstractmethod
    def chunk_choices(self, batch: Batch) -> list[Fields]:
        """Returns the choice of each chunk that a batch produces."""

    @abstractmethod
    def joined_content(self, parts: list[Fields]) -> Fields:
        """Joins the content of all of one choice's chunks into the fields that an unstreamed choice has for it."""

    def is_plain(self, choice: int) -> bool:
        """Whether the text of the choice's open part goes to the client unchanged."""
        return True

    def chunk(self, choice: Fields, **extra: Any) -> ApiEvent:
        if self._include_usage:
            extra["usage"] = self._usage() if self._running_usage else None
        return UNNAMED, {**self._head, "choices": [choice], **extra}

    def choice(self, batch: Batch, logprobs: Fields | None, finish: Finish | None, **content: Any) -> Fields:
        """Returns a chunk's choice: the API's own `content`, among the fields that both APIs have."""
        choice = {"index": batch.choice, **content, "logprobs": logprobs, "finish_reason": finish and finish.reason}
        if finish is not None:
            choice["stop_reason"] = finish.stop
        if self.shows_token_ids:
            choice["token_ids"] = batch.token_ids
        return choice

    def write(self, batches: list[Batch]) -> list[ApiEvent]:
        events: list[ApiEvent] = []
        for batch in batches:
            if len(batch.events) == 1 and type(delta := batch.events[0]) is PartDelta:
                if template := self._templates.get(batch.choice) or self._new_template(batch.choice):
                    events.append((UNNAMED, template[0] + encode_json(delta.text) + template[1]))
                    continue
            elif batch.events:  # Another part may begin here.
                self._templates.pop(batch.choice, None)
                if self.body.prompt_logprobs is not None and isinstance(echo := batch.events[0], Echo):
                    self._echoes[batch.choice] = echo
            self._count(batch)
            events += map(self.chunk, self.chunk_choices(batch))
        return events

    def close(self, error: BatonError | None) -> list[ApiEvent]:
        if error is not None:
            return [(UNNAMED, error_body(error))]
        if self._include_usage:
            return [(UNNAMED, {**self._head, "choices": [], "usage": self._usage(), **self._timings()})]
        return []

    def collect(self, events: list[ApiEvent]) -> Fields:
        parts: list[list[Fields]] = [[] for _ in self.prompt.sequences]
        for event in events:
            [choice] = fields_of(event)["choices"]
            parts[choice["index"]].append(choice)
        return {
            **self._head,
            "object": self.whole_object,
            "choices": list(map(self._joined_choice, parts)),
            "usage": self._usage(),
            **self._timings(),
        }

    def prompt_logprobs(self, choice: int) -> Fields:
        """The field in vLLM's form, if it was asked for. A token that is not among the alternatives has no rank."""
        if (count := self.body.prompt_logprobs) is None or choice not in self._echoes:
            return {}
        rows: list[Fields | None] = []
        for entry in self._echoes[choice].logprobs or ():
            ranked = [(entry.token, None), *zip(entry.top[:count], range(1, count + 1), strict=False)]
            row = {
                str(token.token_id): {
                    "logprob": token.logprob,
                    "rank": rank,
                    "decoded_token": token.data.decode(errors="replace"),
                }
                for token, rank in ranked
            }
            rows.append(None if entry.token.logprob is None else row)
        return {"prompt_logprobs": rows}

    def _new_template(self, choice: int) -> tuple[bytes, bytes] | None:
        if choice not in self._templates:
            self._templates[choice] = None
            is_plain = not (self._running_usage or self.shows_token_ids) and self.prompt.decoding.logprobs is None
            if is_plain and self.body.stream and self.is_plain(choice):
                for sample in self.chunk_choices(Batch(choice, [], [PartDelta(PLACEHOLDER)])):
                    self._templates[choice] = split_at_placeholder(encode_json(self.chunk(sample)[1]))
        return self._templates[choice]

    def _joined_choice(self, parts: list[Fields]) -> Fields:
        last, logprobs = parts[-1], None
        if scored := [part["logprobs"] for part in parts if part["logprobs"] is not None]:
            logprobs = {
                key: [entry for each in scored for entry in each[key]] if isinstance(value, list) else value
                for key, value in scored[0].items()
            }
        choice = {"index": last["index"], **self.joined_content(parts), "logprobs": logprobs}
        choice |= {"finish_reason": last["finish_reason"], "stop_reason": last["stop_reason"]}
        if self.shows_token_ids:
            choice["token_ids"] = [token_id for part in parts for token_id in part["token_ids"]]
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
