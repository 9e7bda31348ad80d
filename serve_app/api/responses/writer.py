"""Writing a response and its events. Until it ends, both follow from the neutral events alone."""

import time
from typing import Any

from deployments.contracts.errors import BatonError, InvalidRequest
from deployments.contracts.events import Batch, Finish, PartDelta, PartEnd, PartStart, Usage
from serve_app.api.openai.errors import error_body
from serve_app.api.responding import named_frame
from serve_app.api.responses import output
from serve_app.api.responses.ids import output_id
from serve_app.api.responses.logprobs import Unclaimed
from serve_app.api.responses.tools import Callee
from serve_app.sealing import Sealer
from serve_app.store.records import Item

Fields = dict[str, Any]

DONE = b"data: [DONE]\n\n"


def _usage(usage: Usage) -> Fields:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.output_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.output_tokens,
    }


class ResponseWriter:
    def __init__(self, envelope: Fields, callees: dict[str, Callee], sealer: Sealer, *, has_events: bool) -> None:
        self.has_events = has_events
        self.last_sequence = -1
        self.status: str = envelope["status"]
        self.finish: Finish | None = None
        self._envelope = envelope
        self._callees = callees
        self._sealer = sealer
        self._frames: list[bytes] = []
        self._output: list[Item] = []
        self._open: output.OpenItem | None = None
        self._unclaimed = Unclaimed()

    def take(self) -> bytes:
        """The frames written since the last call."""
        frames, self._frames = self._frames, []
        return b"".join(frames)

    def open(self) -> None:
        self._emit("response.created", {"response": self._envelope})
        self.keep_alive()

    def begin(self) -> None:
        """The engine has accepted the prompt."""
        if self.status == "queued":
            self.status = "in_progress"
            self.keep_alive()

    def keep_alive(self) -> None:
        """An event, since some clients do not count an SSE comment as a sign of life."""
        self._emit(f"response.{self.status}", {"response": self._response(self.status)})

    def write(self, batch: Batch) -> None:
        if batch.logprobs:
            self._unclaimed.tokens += batch.logprobs
        for index, event in enumerate(batch.events):
            if isinstance(event, PartDelta):
                assert self._open is not None
                self._open.grow(event.text)
                if batch.logprobs is not None and self._open.type != "message":
                    self._unclaimed.tokens.clear()
            elif isinstance(event, PartStart):
                self._start(self._item(event))
            elif isinstance(event, PartEnd):
                self._close("incomplete" if batch.is_cut_at(index) else "completed")
            elif isinstance(event, Finish):
                self.finish = event
                if event.reason == "stop" and all(item["type"] == "reasoning" for item in self._output):
                    # Agent loops take a response without a message or a call for unfinished.
                    self._start(output.Message(self._unclaimed))
                    self._close("completed")

    def final(self, error: BatonError | None = None) -> Fields:
        """The response as it ends now. Without an error or the end of the reply, it was cancelled."""
        finish = self.finish
        status = "cancelled" if finish is None else "incomplete" if finish.reason == "length" else "completed"
        response = self._response("failed" if error else status)
        if self._open:
            # It gets no `output_item.done`, on which a client would run half a call.
            response["output"] = [*self._output, self._open.so_far("incomplete")]
        if finish:
            response["usage"] = _usage(finish.usage)
        if error:
            code = "invalid_prompt" if isinstance(error, InvalidRequest) else "server_error"
            response["error"] = {"code": code, "message": error.message}
        elif status == "incomplete":
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        elif status == "completed":
            response["completed_at"] = int(time.time())
        return response

    def close(self, response: Fields, error: BatonError | None = None) -> None:
        if error:
            # The SDK's type has the fields flat, but it raises only for the nested form.
            nested = error_body(error)
            self._emit("error", {key: nested["error"][key] for key in ("code", "message", "param")} | nested)
        # The API has no event for a cancellation.
        kind = "incomplete" if response["status"] == "cancelled" else response["status"]
        self._emit(f"response.{kind}", {"response": response})

    def _response(self, status: str) -> Fields:
        return self._envelope | {"status": status, "output": self._output}

    def _emit(self, kind: str, fields: Fields) -> None:
        if self.has_events:
            self.last_sequence += 1
            self._frames.append(named_frame({"type": kind, "sequence_number": self.last_sequence, **fields}))

    def _item(self, start: PartStart) -> output.OpenItem:
        if start.kind != "tool_call":
            return output.Message(self._unclaimed) if start.kind == "text" else output.Reasoning(self._sealer)
        callee = self._callees.get(start.name) or Callee("function", start.name)
        names = {"call_id": start.call_id, "name": callee.name}
        names |= {"namespace": callee.namespace} if callee.namespace else {}
        return output.CustomCall(names) if callee.kind == "custom" else output.FunctionCall(names)

    def _start(self, item: output.OpenItem) -> None:
        self._open, index = item, len(self._output)
        item.open(output_id(item.type, self._envelope["id"], index), index, self._emit)

    def _close(self, status: str) -> None:
        assert self._open is not None
        self._output.append(self._open.close(status))
        self._open = None
