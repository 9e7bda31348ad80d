"""Writing a response object and its events. Until the response ends, both follow from the run's steps alone."""

import time
from copy import copy

from msgspec.structs import astuple, replace

from deployments.contracts.errors import BatonError, InvalidRequest
from deployments.contracts.events import Batch, Ending, Finish, PartDelta, PartEnd, PartStart, Usage
from serve_app.access.sealing import Sealer
from serve_app.api.responses import client_tools, output, server_output
from serve_app.api.responses.citations import Citations
from serve_app.api.responses.ids import output_id
from serve_app.api.responses.items import as_history
from serve_app.api.responses.logprobs import PendingLogprobs
from serve_app.events import PLACEHOLDER, EncodedEvent, Fields, encode_json, split_at_placeholder
from serve_app.http.openai_errors import error_body
from serve_app.runs.plan import Plan
from serve_app.store.records import Item
from serve_app.telemetry import request_log
from serve_app.tools.loop import LoopCall, ToolLoop
from serve_app.tools.records import ClientTool, Listing, ToolResult


def usage_fields(rounds: list[Usage]) -> Fields:
    usage = Usage(*map(sum, zip(*map(astuple, rounds), strict=True)))
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.output_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.output_tokens,
    }


class ResponseWriter:
    """The Responses API's `RunWriter`. It encodes each event at once, because the items in it go on changing."""

    def __init__(self, plan: Plan, loop: ToolLoop | None, sealer: Sealer) -> None:
        self.has_events = True
        self.last_sequence = -1
        self.status: str = plan.envelope["status"]
        self.ending: Ending | None = None
        self._envelope = plan.envelope
        self._client_tools = plan.client_tools
        self._sealer = sealer.of(plan.owner)
        self._events: list[EncodedEvent] = []
        self._output: list[Item] = list(plan.envelope["output"])
        """It begins with what was made before the run, which is a compaction if anything."""
        self._open: output.OpenItem | None = None
        self._template: tuple[bytes, bytes] | None = None
        """The name of the open item's delta event, and its JSON as a format for a sequence number and a text."""
        self._pending_logprobs = PendingLogprobs()
        self._usages: list[Usage] = []
        self._round: Usage | None = None
        """Of the round that is being generated, from its first token on."""
        self._loop = loop
        self._call: LoopCall | None = None
        """The server's call that is being written."""
        self._whole: tuple[client_tools.Kind, str] | None = None
        """The type and the id of the client's call that is being written, if it has an item type of its own."""
        self._arguments: list[str] = []
        self._waiting: dict[int, server_output.ServerCall] = {}
        """The items that wait for a result, by their call's index in the round."""

    def take(self) -> list[EncodedEvent]:
        events, self._events = self._events, []
        return events

    def open(self) -> None:
        self._emit("response.created", {"response": self._envelope | {"output": []}})
        self._emit(f"response.{self.status}", {"response": self._envelope | {"output": []}})
        for index, item in enumerate(self._output):
            self._emit("response.output_item.added", {"output_index": index, "item": item})
            self._emit("response.output_item.done", {"output_index": index, "item": item})

    def end_without_reply(self, usage: Usage) -> None:
        self.ending, self._usages = "stop", [usage]

    def begin(self) -> None:
        """The engine has accepted the prompt."""
        if self.status == "queued":
            self.status = "in_progress"
            self.keep_alive()

    def keep_alive(self) -> None:
        """Repeats the status as an event, because some clients do not count an SSE comment as activity."""
        self._emit(f"response.{self.status}", {"response": self._response(self.status)})

    def write(self, batch: Batch) -> None:
        if batch.prompt_usage:
            self._round = copy(batch.prompt_usage)
        if self._round:
            self._round.output_tokens += len(batch.token_ids)
        delta = batch.events[0] if len(batch.events) == 1 and batch.logprobs is None else None
        if type(delta) is PartDelta and (growing := self._open) and growing.has_plain_deltas:
            growing.pieces.append(delta.text)
            if self.has_events:
                name, template = self._template or self._new_template(growing)
                self.last_sequence += 1
                self._events.append((name, template % (self.last_sequence, encode_json(delta.text))))
        else:
            self._write_events(batch)

    def _write_events(self, batch: Batch) -> None:
        if batch.logprobs:
            self._pending_logprobs.tokens += batch.logprobs
        for index, event in enumerate(batch.events):
            if isinstance(event, PartDelta):
                (self._open.grow if self._open else self._arguments.append)(event.text)
                if batch.logprobs is not None and not isinstance(self._open, output.MessageItem):
                    self._pending_logprobs.tokens.clear()
            elif isinstance(event, PartStart):
                if item := self._item(event):
                    self._start(item)
            elif isinstance(event, PartEnd):
                self._end_part(batch.is_cut_at(index))
            elif isinstance(event, Finish):
                cached = (self._round or event.usage).cached_tokens  # After a take-over, the event lacks them.
                self._usages.append(replace(event.usage, cached_tokens=cached))
                self._round = None

    def usages(self) -> list[Usage]:
        return self._usages + ([self._round] if self._round else [])

    def add_listing(self, listing: Listing) -> None:
        self._start(server_output.ToolList(listing))
        self._close("completed")

    def start_calls(self, calls: list[LoopCall]) -> None:
        for index, call in enumerate(calls):
            if approved := call.approved:
                self._start(item := server_output.McpCall(approved.label, approved.name, approved.id))
                item.grow(approved.arguments)
                self._await_result(index)
        for waiting in self._waiting.values():
            waiting.start()

    def add_result(self, result: ToolResult) -> None:
        item = self._waiting.pop(result.call)
        item.result = result
        self._output[item.index] = item.close("failed" if result.failure else "completed")

    def end(self, ending: Ending) -> None:
        self.ending = ending
        while self._waiting:  # The token limit came before these calls could be run.
            item = self._waiting.pop(min(self._waiting))
            self._output[item.index] = item.close("incomplete")
        said = [item["type"] for item in self._output if item["type"] != "reasoning"]
        if ending == "stop" and said[-1:] != ["message"]:
            # Agent loops treat a response without a message or a call as unfinished, so add an empty message.
            self._start(output.MessageItem(self._pending_logprobs, None))
            self._close("completed")

    def final(self, error: BatonError | None = None) -> Fields:
        """Returns the response as it stands. If there is no error and the reply has not ended, it was cancelled."""
        status = "cancelled" if self.ending is None else "incomplete" if self.ending == "length" else "completed"
        response = self._response("failed" if error else status) | {"output": list(self._output)}
        # Unfinished items get no `output_item.done`, because a client would then run half a call.
        for item in self._waiting.values():
            response["output"][item.index] = item.so_far("incomplete")
        if self._open:
            response["output"].append(self._open.so_far("incomplete"))
        if usages := self.usages():
            response["usage"] = usage_fields(usages)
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
            # The event has both forms: the SDK's type has the fields at the top level, but it raises only for `error`.
            nested = error_body(error)
            self._emit("error", {key: nested["error"][key] for key in ("code", "message", "param")} | nested)
        # The API has no event for a cancellation.
        kind = "incomplete" if response["status"] == "cancelled" else response["status"]
        self._emit(f"response.{kind}", {"response": response})

    def history_items(self, response: Fields) -> list[Item]:
        return list(map(as_history, response["output"]))

    def _response(self, status: str) -> Fields:
        return self._envelope | {"status": status, "output": self._output}

    def _emit(self, kind: str, fields: Fields) -> None:
        if self.has_events:
            self.last_sequence += 1
            payload = {"type": kind, "sequence_number": self.last_sequence, **fields}
            self._events.append((kind.encode(), encode_json(payload)))

    def _new_template(self, item: output.OpenItem) -> tuple[bytes, bytes]:
        kind, fields = item.plain_delta(PLACEHOLDER)
        sample = encode_json({"type": kind, "sequence_number": PLACEHOLDER, **fields}).replace(b"%", b"%%")
        rest, after = split_at_placeholder(sample)
        before, between = split_at_placeholder(rest)
        self._template = kind.encode(), before + b"%d" + between + b"%b" + after
        return self._template

    def _item(self, start: PartStart) -> output.OpenItem | None:
        loop = self._loop
        if start.kind == "reasoning":
            has_summary = self._envelope["reasoning"]["summary"]
            return (output.SummarizedReasoning if has_summary else output.ReasoningItem)(self._sealer)
        if start.kind == "text":
            return output.MessageItem(
                self._pending_logprobs, Citations(loop.pages) if loop and loop.pages.next_cursor else None
            )
        if loop and (call := loop.begin_call(start.call_id, start.name)).disposition != "client":
            self._call, self._arguments = call, []
            return server_output.streamed_item(call, self._envelope["id"])
        client_tool = self._client_tools.get(start.name) or ClientTool("function", start.name)
        if (kind := client_tool.kind) != "function" and kind != "custom":
            self._whole, self._arguments = (kind, start.call_id), []
            return None
        names = {"call_id": start.call_id, "name": client_tool.name}
        names |= {"namespace": client_tool.namespace} if client_tool.namespace else {}
        return output.CustomCall(names) if client_tool.kind == "custom" else output.FunctionCall(names)

    def _end_part(self, was_cut: bool) -> None:
        if self._call:
            self._end_call(self._call, was_cut)
            return
        if self._whole:
            (kind, call_id), self._whole, arguments = self._whole, None, "".join(self._arguments)
            if not was_cut and (fields := client_tools.call_fields(kind, arguments)):
                self._start(output.WholeCall(f"{kind}_call", {"call_id": call_id, **fields}))
            else:  # As a function's call, it loses nothing, and no client runs it by mistake.
                self._start(item := output.FunctionCall({"call_id": call_id, "name": kind}))
                item.grow(arguments)
        self._close("incomplete" if was_cut else "completed")

    def _end_call(self, call: LoopCall, was_cut: bool) -> None:
        assert self._loop is not None
        self._call = None
        if self._open is None and (item := server_output.whole_item(call, "".join(self._arguments), was_cut)):
            self._start(item)
        if call.disposition == "run":
            self._await_result(len(self._loop.round.calls) - 1)
        elif self._open:
            self._close("completed")

    def _await_result(self, index: int) -> None:
        item = self._open
        assert isinstance(item, server_output.ServerCall)
        item.end_arguments()
        self._output.append(item.so_far("in_progress"))
        self._waiting[index], self._open = item, None

    def _start(self, item: output.OpenItem) -> None:
        self._open, index = item, len(self._output)
        item.open(request_log.note_id(output_id(item.type, self._envelope["id"], index)), index, self._emit)
        self._template = None

    def _close(self, status: str) -> None:
        assert self._open is not None
        self._output.append(self._open.close(status))
        self._open = None
