"""Has a model's template write sample turns, and cuts out the part that the model would generate."""

import json
import re
from typing import Any

from deployments.contracts.prompt import Start
from deployments.contracts.request import Conversation, Message, Tool, ToolCall
from deployments.families.base import Reasoning
from deployments.generate.stop_tokens import end_token_ids
from deployments.model.loading import Model
from deployments.preprocess.preprocessor import make_renderer
from serve_app.recognition.pieces import common_start

QUESTION, THOUGHT, TEXT, RESULT = "When is high water?", "First the tide table.", "Let me look.", "Eleven forty"
NEXT_QUESTION = "And low water?"
TOOL_NAMES = ("get_tide", "book_berth")
CALL_IDS = ("abcdefXYZ", "ghijklUVW")

_STRING = {"type": "string", "description": "A text."}
_PROPERTIES = {
    "boat": {
        "type": "object",
        "description": "The boat.",
        "properties": {"crew": {"type": "array", "items": _STRING}, "draught": {"type": "number"}, "flag": _STRING},
        "required": ["crew", "draught", "flag"],
    },
    "code": _STRING,
    "days": {"type": "integer", "description": "A number."},
    "note": _STRING,
}
TOOLS = [
    Tool(name, "For sailors.", {"type": "object", "properties": _PROPERTIES, "required": []}) for name in TOOL_NAMES
]

Call = tuple[str, dict[str, Any]]


class Unreadable(Exception):
    """A model's files do not show a format that a family can describe. The message says what is lacking."""


def turn(calls: list[Call], text: str = "", reasoning: str | None = None, ids: tuple[str, ...] = CALL_IDS) -> Message:
    made = [ToolCall(ids[n], name, json.dumps(values, ensure_ascii=False)) for n, (name, values) in enumerate(calls)]
    return Message("assistant", text, reasoning=reasoning, tool_calls=made)


def continuation(asked: str, answered: str, reasoning: Reasoning | None, start: Start) -> tuple[str, Start]:
    """The text that the model would generate after the prompt `asked`, and the parser's state at its start."""
    if reasoning and not answered.startswith(asked):
        # The generation prompt ends with a reasoning marker that the history lacks or writes differently.
        for marker in (reasoning.opener, reasoning.closer):
            asked = asked.partition(marker)[0]
        start = "either"
    common = common_start(asked, answered)
    if common != asked:  # The two may part in the middle of a marker.
        common = re.sub(r"[<\[][^<>\[\]\s]*$", "", common)
    output = answered[len(common) :]
    if reasoning and start == "either" and output.startswith(reasoning.closer):
        return output.removeprefix(reasoning.closer), "content"  # This is how the prompt ends with thinking off.
    return output, start


class Turns:
    """All texts begin after the question, since some templates move the tools about before it."""

    def __init__(self, model: Model) -> None:
        self._renderer = make_renderer(model)
        self.prompt = self._renderer.render(self._conversation([]))
        self.asked = self.prompt.rpartition(QUESTION)[2]
        self.end_tokens = [each for token in end_token_ids(model) if (each := model.tokenizer.decode([token]))]

    @property
    def start(self) -> Start:
        return self._renderer.encode(self._conversation([]))[1]

    def closed(self, *messages: Message) -> str:
        """The text up to the end of the last message."""
        conversation = self._conversation(list(messages))
        conversation.ending = "closed"
        return self._renderer.render(conversation).partition(QUESTION)[2]

    def answered(self, message: Message) -> str:
        """The text up to the first result, or the next question. In a tool loop, templates keep a turn's reasoning."""
        results = [Message("tool", RESULT, name=call.name, tool_call_id=call.id) for call in message.tool_calls]
        text = self._renderer.render(self._conversation([message, *(results or [Message("user", NEXT_QUESTION)])]))
        return text.partition(QUESTION)[2].partition(RESULT if results else NEXT_QUESTION)[0]

    def before_end(self, text: str) -> tuple[str, str | None]:
        """Split a text at its first end token."""
        found = min(((text.find(end), end) for end in self.end_tokens if end in text), default=None)
        return (text[: found[0]], found[1]) if found else (text, None)

    @staticmethod
    def _conversation(messages: list[Message]) -> Conversation:
        return Conversation(messages=[Message("user", QUESTION), *messages], tools=TOOLS, reasoning_effort="high")
