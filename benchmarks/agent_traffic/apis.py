"""A history as the body of a streamed request to each API."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from msgspec.json import encode

from benchmarks.agent_traffic.history import Exchange, History

Json = dict[str, Any]
_CACHE_CONTROL = {"cache_control": {"type": "ephemeral"}}


def _chat_head(history: History) -> tuple[Json, list[Json]]:
    messages = [{"role": "system", "content": history.system}, {"role": "user", "content": history.task}]
    return {"stream_options": {"include_usage": True}}, messages


def _chat_exchange(exchange: Exchange) -> list[Json]:
    said: Json = {"role": "assistant", "content": exchange.text, "reasoning_content": exchange.reasoning}
    if exchange.user:
        return [said, {"role": "user", "content": exchange.user}]
    said["tool_calls"] = [
        {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": encode(c.arguments).decode()}}
        for c in exchange.calls
    ]
    return [said, *({"role": "tool", "tool_call_id": call.id, "content": call.result} for call in exchange.calls)]


def user_item(text: str) -> Json:
    return {"type": "message", "role": "user", "content": [{"type": "input_text", "text": text}]}


def _responses_head(history: History) -> tuple[Json, list[Json]]:
    return {"instructions": history.system}, [user_item(history.task)]


def _responses_exchange(exchange: Exchange) -> list[Json]:
    return [
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": exchange.reasoning}]},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": exchange.text}]},
        *(
            {"type": "function_call", "call_id": c.id, "name": c.name, "arguments": encode(c.arguments).decode()}
            for c in exchange.calls
        ),
        *({"type": "function_call_output", "call_id": call.id, "output": call.result} for call in exchange.calls),
        *([user_item(exchange.user)] if exchange.user else []),
    ]


def _messages_head(history: History) -> tuple[Json, list[Json]]:
    system = [{"type": "text", "text": history.system} | _CACHE_CONTROL]
    return {"system": system}, [{"role": "user", "content": [{"type": "text", "text": history.task}]}]


def _messages_exchange(exchange: Exchange) -> list[Json]:
    said = [
        {"type": "thinking", "thinking": exchange.reasoning, "signature": ""},
        {"type": "text", "text": exchange.text},
        *({"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments} for call in exchange.calls),
    ]
    results = [{"type": "tool_result", "tool_use_id": call.id, "content": call.result} for call in exchange.calls]
    heard = results or [{"type": "text", "text": exchange.user}]
    return [{"role": "assistant", "content": said}, {"role": "user", "content": heard}]


@dataclass(frozen=True)
class Api:
    path: str
    array: str
    limit: str
    head: Callable[[History], tuple[Json, list[Json]]]
    """The fields and the first elements that hold the system prompt and the task."""
    exchange: Callable[[Exchange], list[Json]]
    tool: Callable[[Json], Json]
    store: bool | None = None
    marks_last_block: bool = False
    """Claude Code moves `cache_control` to the last block, so each turn changes the bytes of the one before."""

    def elements(self, exchange: Exchange) -> bytes:
        if self.path not in exchange.encoded:
            exchange.encoded[self.path] = encode(self.exchange(exchange))[1:-1]
        return exchange.encoded[self.path]

    def body(self, history: History, tools: list[Json], max_tokens: int) -> bytes:
        fields, first = self.head(history)
        elements = [encode(first)[1:-1], *map(self.elements, history.exchanges)]
        if self.marks_last_block:
            last = self.exchange(history.exchanges[-1]) if history.exchanges else first
            last[-1]["content"][-1] |= _CACHE_CONTROL
            elements[-1] = encode(last)[1:-1]
        return self._joined(fields, elements, tools, max_tokens)

    def next_body(self, history: History, tools: list[Json], max_tokens: int, previous_id: str) -> bytes:
        """For stored Responses: a word from the user and the newest exchange, after the response with that id."""
        fields = self.head(history)[0] | {"previous_response_id": previous_id}
        return self._joined(fields, [encode(user_item(GO_ON)), self.elements(history.exchanges[-1])], tools, max_tokens)

    def _joined(self, fields: Json, elements: list[bytes], tools: list[Json], max_tokens: int) -> bytes:
        fields = fields | {"model": MODEL, "stream": True, self.limit: max_tokens, "tools": list(map(self.tool, tools))}
        if self.store is not None:
            fields["store"] = self.store
        return b'%b,"%b":[%b]}' % (encode(fields)[:-1], self.array.encode(), b",".join(elements))


MODEL = "m"
GO_ON = "Go on."
CHAT = Api(
    "/v1/chat/completions",
    "messages",
    "max_tokens",
    _chat_head,
    _chat_exchange,
    lambda tool: {"type": "function", "function": tool},
)
RESPONSES = Api(
    "/v1/responses",
    "input",
    "max_output_tokens",
    _responses_head,
    _responses_exchange,
    lambda tool: {"type": "function"} | tool,
    store=False,
)
STORED = replace(RESPONSES, store=True)
MESSAGES = Api(
    "/v1/messages",
    "messages",
    "max_tokens",
    _messages_head,
    _messages_exchange,
    lambda tool: {"name": tool["name"], "description": tool["description"], "input_schema": tool["parameters"]},
    marks_last_block=True,
)
APIS = {"Chat": CHAT, "Messages": MESSAGES, "Responses": RESPONSES, "stored Responses": STORED}
