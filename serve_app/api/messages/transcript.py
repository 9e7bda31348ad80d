"""Joining Anthropic's turns into neutral messages, with each tool result behind its call."""

from msgspec.structs import replace

from deployments.contracts.request import Message
from serve_app.api.common.content import joined
from serve_app.api.messages.blocks import Location, ReadTurn, ToolResult, wrong


class Transcript:
    """Builds the neutral messages from a request's turns, in order. It changes none of them, since they are cached."""

    def __init__(self, is_strict: bool) -> None:
        """With `is_strict`, every call needs its result and every result its call."""
        self.messages: list[Message] = []
        self.referenced: dict[str, None] = {}
        """The tools that were called or referred to, in that order."""
        self._is_strict = is_strict
        self._calls: dict[str, str] = {}
        self._unanswered: dict[str, Location] = {}
        self._results_end = 0
        self._joined: Message | None = None
        """The latest copy into which several assistant turns were joined."""

    def add(self, turn: ReadTurn, index: int) -> None:
        self.referenced |= turn.referenced
        for result in turn.results:
            self._add_result(result, index)
        if (message := turn.message) is None:
            return
        if message.role != "assistant":
            self.messages.append(message)
            return
        if self.messages and (last := self.messages[-1]).role == "assistant":
            if last is not self._joined:
                self._joined = self.messages[-1] = last = replace(last, tool_calls=list(last.tool_calls))
            last.content = joined(last.content, message.content)
            last.reasoning = joined(last.reasoning, message.reasoning or "") or None
            last.tool_calls += message.tool_calls
        else:
            self.check_answered()
            self._calls = {}
            self.messages.append(message)
            self._results_end = len(self.messages)
        for call, block in zip(message.tool_calls, turn.call_blocks, strict=True):
            self._calls[call.id], self._unanswered[call.id] = call.name, ("messages", index, "content", block)

    def check_answered(self) -> None:
        for call_id, location in self._unanswered.items() if self._is_strict else ():
            raise wrong(location, f"is the call {call_id[:100]!r}, but no `tool_result` for it follows")

    def _add_result(self, result: ToolResult, index: int) -> None:
        call_id = result.call_id
        if self._is_strict and call_id not in self._calls:
            location = ("messages", index, "content", result.block, "tool_use_id")
            raise wrong(location, f"is {call_id[:100]!r}, but the turn before has no such `tool_use`")
        self._unanswered.pop(call_id, None)
        # Each result is placed right after its call's turn, whatever the client put in between.
        self._results_end = self._results_end if call_id in self._calls else len(self.messages)
        message = Message("tool", result.text, self._calls.get(call_id), tool_call_id=call_id)
        self.messages.insert(self._results_end, message)
        self._results_end += 1
