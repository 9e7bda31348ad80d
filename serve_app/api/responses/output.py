"""The kinds of output item, and the events that each emits while it is written."""

from collections.abc import Callable
from typing import Any

from serve_app.access.sealing import Sealer
from serve_app.api.common.raw_input import RawInput
from serve_app.api.responses.citations import Citations
from serve_app.api.responses.logprobs import PendingLogprobs
from serve_app.store.records import Item

Emit = Callable[[str, dict[str, Any]], None]


class OpenItem:
    """An output item that is being written.

    It is announced without content, because clients append the deltas to the item in `output_item.added`.
    """

    type: str
    has_plain_deltas = False
    """Whether `grow`, without log-probabilities, only appends to `pieces` and emits `plain_delta`."""

    def __init__(self, fields: Item) -> None:
        self._fields = fields
        self.pieces: list[str] = []
        self._locator: dict[str, Any] = {}

    def open(self, item_id: str, index: int, emit: Emit) -> None:
        self._emit, self.index = emit, index
        self._fields = {"id": item_id, "type": self.type, "status": "in_progress", **self._fields}
        self._locator = {"item_id": item_id, "output_index": index}
        emit("response.output_item.added", {"output_index": index, "item": self._fields})

    def grow(self, text: str) -> None:
        raise NotImplementedError

    def plain_delta(self, text: str) -> tuple[str, dict[str, Any]]:
        """Returns the type and the fields of the event for more text. Only for an item that `has_plain_deltas`."""
        raise NotImplementedError

    def so_far(self, status: str) -> Item:
        return self._fields | {"status": status} | self._filled("".join(self.pieces))

    def close(self, status: str) -> Item:
        item = self.so_far(status)
        self._announce(item)
        self._emit("response.output_item.done", {"output_index": self.index, "item": item})
        return item

    def _filled(self, text: str) -> Item:
        raise NotImplementedError

    def _announce(self, item: Item) -> None:
        raise NotImplementedError


class _WithPart(OpenItem):
    def open(self, item_id: str, index: int, emit: Emit) -> None:
        super().open(item_id, index, emit)
        self._locator["content_index"] = 0
        emit("response.content_part.added", {**self._locator, "part": self._part("")})

    def _part(self, text: str) -> Item:
        raise NotImplementedError

    def _filled(self, text: str) -> Item:
        return {"content": [self._part(text)]}

    def _announce(self, item: Item) -> None:
        [part] = item["content"]
        whole = {key: part[key] for key in ("text", "logprobs") if key in part}
        self._emit(f"response.{part['type']}.done", self._locator | whole)
        self._emit("response.content_part.done", {**self._locator, "part": part})


class ReasoningItem(_WithPart):
    type = "reasoning"
    has_plain_deltas = True

    def __init__(self, sealer: Sealer) -> None:
        super().__init__({"summary": [], "content": []})
        self._sealer = sealer

    def grow(self, text: str) -> None:
        self.pieces.append(text)
        self._emit(*self.plain_delta(text))

    def plain_delta(self, text: str) -> tuple[str, dict[str, Any]]:
        return "response.reasoning_text.delta", {**self._locator, "delta": text}

    def _part(self, text: str) -> Item:
        return {"type": "reasoning_text", "text": text}

    def _filled(self, text: str) -> Item:
        blob = self._sealer.seal(text)
        return super()._filled(text) | ({"encrypted_content": blob} if blob else {})


class SummarizedReasoning(ReasoningItem):
    """An open-weight model hides nothing, so the summary is the reasoning itself. It costs no further generation."""

    has_plain_deltas = False

    def open(self, item_id: str, index: int, emit: Emit) -> None:
        super().open(item_id, index, emit)
        self._in_summary = {"item_id": item_id, "output_index": index, "summary_index": 0}
        emit("response.reasoning_summary_part.added", {**self._in_summary, "part": _summary_part("")})

    def grow(self, text: str) -> None:
        super().grow(text)
        self._emit("response.reasoning_summary_text.delta", {**self._in_summary, "delta": text})

    def _filled(self, text: str) -> Item:
        return super()._filled(text) | {"summary": [_summary_part(text)]}

    def _announce(self, item: Item) -> None:
        super()._announce(item)
        [part] = item["summary"]
        self._emit("response.reasoning_summary_text.done", {**self._in_summary, "text": part["text"]})
        self._emit("response.reasoning_summary_part.done", {**self._in_summary, "part": part})


def _summary_part(text: str) -> Item:
    return {"type": "summary_text", "text": text}


class MessageItem(_WithPart):
    type = "message"

    def __init__(self, pending_logprobs: PendingLogprobs, citations: Citations | None) -> None:
        super().__init__({"role": "assistant", "content": []})
        self._pending_logprobs = pending_logprobs
        self._citations = citations
        self.has_plain_deltas = citations is None
        self._logprobs: list[Item] = []
        self._annotations: list[Item] = []

    def grow(self, text: str) -> None:
        logprobs = self._pending_logprobs.claim(text) if self._pending_logprobs.tokens else []
        text, annotations = self._citations.feed(text) if self._citations else (text, [])
        self._add(text, logprobs)
        for annotation in annotations:
            fields = {"annotation_index": len(self._annotations), "annotation": annotation}
            self._annotations.append(annotation)
            self._emit("response.output_text.annotation.added", self._locator | fields)

    def plain_delta(self, text: str) -> tuple[str, dict[str, Any]]:
        return self._delta(text, [])

    def close(self, status: str) -> Item:
        self._add(self._citations.finish() if self._citations else "", [])
        return super().close(status)

    def _add(self, text: str, logprobs: list[Item]) -> None:
        if text or logprobs:
            self.pieces.append(text)
            self._logprobs += logprobs
            self._emit(*self._delta(text, logprobs))

    def _delta(self, text: str, logprobs: list[Item]) -> tuple[str, dict[str, Any]]:
        return "response.output_text.delta", {**self._locator, "delta": text, "logprobs": logprobs}

    def _part(self, text: str) -> Item:
        return {"type": "output_text", "text": text, "annotations": self._annotations, "logprobs": self._logprobs}


class FunctionCall(OpenItem):
    type = "function_call"
    has_plain_deltas = True

    def __init__(self, names: Item) -> None:
        super().__init__(names | {"arguments": ""})

    def grow(self, text: str) -> None:
        self.pieces.append(text)
        self._emit(*self.plain_delta(text))

    def plain_delta(self, text: str) -> tuple[str, dict[str, Any]]:
        return "response.function_call_arguments.delta", {**self._locator, "delta": text}

    def _filled(self, text: str) -> Item:
        return {"arguments": text}

    def _announce(self, item: Item) -> None:
        whole = {"name": item["name"], "arguments": item["arguments"]}
        self._emit("response.function_call_arguments.done", self._locator | whole)


class CustomCall(OpenItem):
    type = "custom_tool_call"

    def __init__(self, names: Item) -> None:
        super().__init__(names | {"input": ""})
        self._input = RawInput()

    def grow(self, text: str) -> None:
        self._add(self._input.feed(text))

    def close(self, status: str) -> Item:
        self._add(self._input.finish())
        return super().close(status)

    def _add(self, text: str) -> None:
        if text:
            self.pieces.append(text)
            self._emit("response.custom_tool_call_input.delta", {**self._locator, "delta": text})

    def _filled(self, text: str) -> Item:
        return {"input": text}

    def _announce(self, item: Item) -> None:
        self._emit("response.custom_tool_call_input.done", {**self._locator, "input": item["input"]})


class WholeCall(OpenItem):
    """A call of one of OpenAI's own tool types. Its fields are known only once its arguments have ended."""

    def __init__(self, kind: str, fields: Item) -> None:
        super().__init__(fields)
        self.type = kind

    def _filled(self, text: str) -> Item:
        return {}

    def _announce(self, item: Item) -> None:
        """It has no events of its own."""
