"""Joining Anthropic's turns into neutral messages, with each tool result behind its call."""

from msgspec.structs import replace

from deployments.contracts.request import Message
from serve_app.api.common.content import TurnTexts
from serve_app.api.common.side_calls import summary_text
from serve_app.api.messages.blocks import Location, ReadTurn, wrong
from serve_app.api.messages.tools import ToolChange


class Transcript:
    """Builds the neutral messages from a request's turns, in order. It changes none of them, since they are cached."""

    def __init__(self, system: Message | None, is_strict: bool) -> None:
        """With `is_strict`, every call needs its result."""
        self._system = [system] if system else []
        self.messages = list(self._system)
        self.tool_changes: list[ToolChange] = []
        self.effort: str | None = None
        """The latest that a system turn has set."""
        self.referenced: dict[str, None] = {}
        """The tools that were called or referred to, in that order."""
        self._is_strict = is_strict
        self._calls: dict[str, str] = {}
        self._unanswered: dict[str, Location] = {}
        self._results_end = 0
        self._texts = TurnTexts()
        self._joined: Message | None = None
        """The latest copy into which several assistant turns were joined."""

    def add_all(self, turns: list[ReadTurn]) -> None:
        last_user = next((place for place in reversed(range(len(turns))) if turns[place].role == "user"), 0)
        for index, turn in enumerate(turns):
            if turn.summary is not None:
                self.messages = [*self._system, Message("user", summary_text(turn.summary))]
                self._calls, self._unanswered = {}, {}
            self.referenced |= turn.referenced
            self.tool_changes += turn.tool_changes
            self.effort = turn.effort or self.effort
            for result in turn.results:
                self._add_result(result)
            if turn.message and not (turn.is_transient and index < last_user):
                self._add_message(turn, turn.message, index)
        self._texts.finish()
        self._check_answered()

    def _add_message(self, turn: ReadTurn, message: Message, index: int) -> None:
        if message.role != "assistant":
            self.messages.append(message)
            return
        if self.messages and (last := self.messages[-1]).role == "assistant":
            if last is not self._joined:
                self._joined = self.messages[-1] = last = replace(last, tool_calls=list(last.tool_calls))
            self._texts.add(last, "content", message.content)
            self._texts.add(last, "reasoning", message.reasoning)
            last.tool_calls += message.tool_calls
        else:
            self._check_answered()
            self._calls = {}
            self.messages.append(message)
            self._results_end = len(self.messages)
        for call, block in zip(message.tool_calls, turn.call_blocks, strict=True):
            self._calls[call.id], self._unanswered[call.id] = call.name, ("messages", index, "content", block)

    def _check_answered(self) -> None:
        for call_id, location in self._unanswered.items() if self._is_strict else ():
            raise wrong(location, f"is the call {call_id[:100]!r}, but no `tool_result` for it follows")

    def _add_result(self, result: Message) -> None:
        call_id = result.tool_call_id or ""
        self._unanswered.pop(call_id, None)
        # Each result is placed right after its call's turn, whatever the client put in between.
        message = replace(result, name=self._calls.get(call_id))
        self.messages.insert(self._results_end if call_id in self._calls else len(self.messages), message)
        self._results_end += call_id in self._calls
