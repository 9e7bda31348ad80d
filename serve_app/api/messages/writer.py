"""Writing a Messages reply."""

import uuid
from collections.abc import Iterator
from typing import ClassVar, NamedTuple

from pydantic_core import from_json

from deployments.contracts.errors import BatonError
from deployments.contracts.events import Batch, Finish, PartDelta, PartEnd, PartKind, PartStart, Usage
from deployments.contracts.prompt import Prompt
from serve_app.access.sealing import Sealer
from serve_app.api.common.side_calls import Summary
from serve_app.api.messages.reader import MessagesBody
from serve_app.api.messages.tool_input import ToolInput
from serve_app.events import PLACEHOLDER, ApiEvent, Fields, encode_json, fields_of, named, split_at_placeholder
from serve_app.http.anthropic_errors import error_body
from serve_app.http.statuses import error_status
from serve_app.telemetry import request_log

_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "tool_call": ("input_json_delta", "partial_json"),
}
_UNSEALED = "unsealed"
"""The signature when there is no sealing key. Some clients drop a thinking block whose signature is empty."""


def _usage(usage: Usage) -> Fields:
    """In Anthropic's API, `input_tokens` does not include the cached tokens."""
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": usage.cached_tokens,
        "output_tokens": usage.output_tokens,
        "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
    }


class Context(NamedTuple):
    """What was done to the conversation before the reply."""

    applied_edits: list[Fields]
    summary: Summary | None = None
    is_summary_alone: bool = False


class MessagesWriter:
    ends_with_done: ClassVar[bool] = False

    def __init__(self, body: MessagesBody, prompt: Prompt, sealer: Sealer, context: Context) -> None:
        [sequence] = prompt.sequences
        self._context = context
        self._edits = (
            {"context_management": {"applied_edits": context.applied_edits}} if body.context_management else {}
        )
        self._sealer = sealer
        # Some models, such as gpt-oss, reason even when told not to, so their reasoning is dropped here.
        self._drops_thinking = body.thinking is not None and body.thinking.type == "disabled"
        self._omits_thinking = body.thinking is not None and body.thinking.display == "omitted" and sealer.has_key
        self._window_ends_first = sequence.max_tokens < body.max_tokens
        self._message: Fields = {
            "id": request_log.note_id(f"msg_{uuid.uuid4().hex}", is_reply=True),
            "type": "message",
            "role": "assistant",
            "model": prompt.model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": _usage(Usage(sequence.prompt_length)),
        }
        self._index = -1
        self._open: PartKind | None = None
        self._thoughts: list[str] = []
        self._input = ToolInput()
        self._is_streamed = body.stream
        self._template: tuple[bytes, bytes] | None = None
        """The JSON around more text in the open block."""

    def open(self) -> list[ApiEvent]:
        events: list[Fields] = [{"type": "message_start", "message": self._message}]
        if summary := self._context.summary:
            self._index, block = 0, {"type": "compaction", "content": "", "encrypted_content": None}
            block["signature"] = self._sealer.seal(summary.text) or _UNSEALED
            delta = {"type": "compaction_delta", "content": summary.text}
            events += [
                {"type": "content_block_start", "index": 0, "content_block": block},
                {"type": "content_block_delta", "index": 0, "delta": delta},
                {"type": "content_block_stop", "index": 0},
            ]
        return list(map(named, events))

    def write(self, batches: list[Batch]) -> list[ApiEvent]:
        events: list[ApiEvent] = []
        for batch in batches:
            if len(batch.events) != 1 or type(delta := batch.events[0]) is not PartDelta or not self._is_streamed:
                events += map(named, self._events(batch))
            elif self._open and (text := delta.text if self._open == "text" else self._shown(delta.text)):
                before, after = self._template or self._new_template()
                events.append((b"content_block_delta", before + encode_json(text) + after))
        return events

    def keep_alive(self) -> list[ApiEvent]:
        return [named({"type": "ping"})]

    def close(self, error: BatonError | None) -> list[ApiEvent]:
        return [named(error_body(error, error_status(error)) if error else {"type": "message_stop"})]

    def collect(self, events: list[ApiEvent]) -> Fields:
        message = dict(self._message)
        blocks: list[tuple[Fields, dict[str, list[str]]]] = []
        for event in map(fields_of, events):
            if event["type"] == "content_block_start":
                blocks.append((event["content_block"], {}))
            elif event["type"] == "content_block_delta":
                _, (key, text) = event["delta"].items()
                blocks[-1][1].setdefault(key, []).append(text)
            elif event["type"] == "message_delta":
                message |= event["delta"] | {"usage": event["usage"]} | self._edits
        message["content"] = [block | {key: "".join(texts) for key, texts in more.items()} for block, more in blocks]
        for block in message["content"]:
            if arguments := block.pop("partial_json", None):
                block["input"] = from_json(arguments, allow_partial=True)  # As the SDKs read a call that was cut off.
        return message

    def _new_template(self) -> tuple[bytes, bytes]:
        self._template = split_at_placeholder(encode_json(next(self._delta(PLACEHOLDER))))
        return self._template

    def _events(self, batch: Batch) -> Iterator[Fields]:
        for index, event in enumerate(batch.events):
            if isinstance(event, PartDelta):
                yield from self._delta(self._shown(event.text))
            elif isinstance(event, PartStart):
                if event.kind != "reasoning" or not self._drops_thinking:
                    yield self._start(event)
            elif isinstance(event, PartEnd):
                yield from self._stop(batch.is_cut_at(index))
            elif isinstance(event, Finish):
                usage = _usage(event.usage) | self._iterations(event.usage)
                yield {"type": "message_delta", "delta": self._ending(event), "usage": usage} | self._edits

    def _iterations(self, usage: Usage) -> Fields:
        """The figures at the top leave the summary out, so that they tell a client how full the context is now."""
        if (summary := self._context.summary) is None:
            return {}
        own = [] if self._context.is_summary_alone else [_usage(usage) | {"type": "message"}]
        return {"iterations": [_usage(summary.usage) | {"type": "compaction"}, *own]}

    def _shown(self, text: str) -> str:
        if self._open == "reasoning":
            self._thoughts.append(text)
            return "" if self._omits_thinking else text
        return self._input.feed(text) if self._open == "tool_call" else text

    def _start(self, start: PartStart) -> Fields:
        self._index += 1
        self._template = None
        self._open, self._thoughts, self._input = start.kind, [], ToolInput()
        block: Fields = {"type": "text", "text": ""}
        if start.kind == "reasoning":
            block = {"type": "thinking", "thinking": "", "signature": ""}
        elif start.kind == "tool_call":
            # Clients need ids that are unique across a conversation, even after they have compacted it.
            call_id = request_log.note_id(f"toolu_{uuid.uuid4().hex[:24]}")
            block = {"type": "tool_use", "id": call_id, "name": start.name, "input": {}}
        return {"type": "content_block_start", "index": self._index, "content_block": block}

    def _delta(self, text: str, names: tuple[str, str] | None = None) -> Iterator[Fields]:
        if text and self._open:
            kind, key = names or _DELTAS[self._open]
            yield {"type": "content_block_delta", "index": self._index, "delta": {"type": kind, key: text}}

    def _stop(self, was_cut: bool) -> Iterator[Fields]:
        if self._open == "reasoning":
            signature = self._sealer.seal("".join(self._thoughts)) or _UNSEALED
            yield from self._delta(signature, ("signature_delta", "signature"))
        elif self._open == "tool_call" and not was_cut:  # Completing a truncated call would make it look whole.
            yield from self._delta(self._input.finish())
        if self._open:
            yield {"type": "content_block_stop", "index": self._index}
        self._open = None

    def _ending(self, finish: Finish) -> Fields:
        if self._context.is_summary_alone:
            reason = "compaction"
        elif finish.reason == "length":
            reason = "model_context_window_exceeded" if self._window_ends_first else "max_tokens"
        elif finish.reason == "tool_calls":
            reason = "tool_use"
        else:
            reason = "end_turn" if finish.stop is None else "stop_sequence"
        return {"stop_reason": reason, "stop_sequence": finish.stop if reason == "stop_sequence" else None}
