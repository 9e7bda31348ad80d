"""Writing a Chat Completions reply."""

from typing import Any

from deployments.contracts.events import Batch, Candidate, Finish, PartDelta, PartEnd, PartKind, PartStart, TokenLogprob
from deployments.contracts.prompt import Prompt
from serve_app.api.chat.reader import ChatBody
from serve_app.api.common.media import places_of
from serve_app.api.common.openai.choices_writer import ChoicesWriter
from serve_app.api.common.raw_input import RawInput
from serve_app.events import ApiEvent, Fields
from serve_app.settings.application import Settings
from serve_app.telemetry import request_log


class ChatWriter(ChoicesWriter):
    id_prefix = "chatcmpl"
    chunk_object = "chat.completion.chunk"
    whole_object = "chat.completion"

    def __init__(self, body: ChatBody, prompt: Prompt, settings: Settings) -> None:
        super().__init__(body, prompt, settings)
        self._chat_body, self._settings = body, settings
        self._reasoning_field = settings.reasoning_field
        # As in vLLM, hiding the reasoning also hides the token ids and log-probabilities, which would reveal it.
        self._hides_reasoning = not body.include_reasoning
        self.shows_token_ids = body.return_token_ids and not self._hides_reasoning
        self._open: dict[int, PartKind] = {}
        self._last_call = [-1] * len(prompt.sequences)
        self._custom_names = {declared.tool.name for declared in body.tools or () if declared.is_custom}
        self._raw_inputs: dict[int, RawInput] = {}
        """By choice, while it writes a call of a custom tool."""
        self._has_functions = bool(body.functions)
        last = body.messages[-1]
        self._echo = (last.content or "") if body.echo and last.role == "assistant" else ""
        self._prompt_ids: Fields = {"prompt_token_ids": prompt.sequences[0].prompt_ids} if body.return_token_ids else {}
        if body.return_token_ids and prompt.images:
            self._prompt_ids["prompt_images"] = places_of(prompt.images)

    def unstreamed(self) -> "ChatWriter":
        """A new writer of the same reply."""
        writer = ChatWriter(self._chat_body.model_copy(update={"stream": False}), self.prompt, self._settings)
        writer._head = self._head
        request_log.note_id(self._head["id"], is_reply=True)
        return writer

    def open(self) -> list[ApiEvent]:
        delta = {"role": "assistant", "content": self._echo}
        choices = [self.choice(Batch(s.choice, [], []), None, None, delta=delta) for s in self.prompt.sequences]
        return [self.chunk(choices[0], **self._prompt_ids), *map(self.chunk, choices[1:])]

    def keep_alive(self) -> list[ApiEvent]:
        return [self.chunk(self.choice(Batch(0, [], []), None, None, delta={}))]

    def collect(self, events: list[ApiEvent]) -> Fields:
        return super().collect(events) | self._prompt_ids | self.prompt_logprobs(0)

    def choice(self, batch: Batch, logprobs: Fields | None, finish: Finish | None, **content: Any) -> Fields:
        choice = super().choice(batch, logprobs, finish, **content)
        if self._has_functions and choice["finish_reason"] == "tool_calls":
            choice["finish_reason"] = "function_call"
        return choice

    def is_plain(self, choice: int) -> bool:
        return choice not in self._raw_inputs

    def chunk_choices(self, batch: Batch) -> list[Fields]:
        nothing = Batch(batch.choice, [], [])
        deltas = self._deltas(batch)
        logprobs = self._logprobs(batch.logprobs)
        if not deltas and (logprobs or self.shows_token_ids):
            deltas = [{}]
        choices = [self.choice(batch, logprobs, None, delta=delta) for delta in deltas[:1]]
        choices += [self.choice(nothing, None, None, delta=delta) for delta in deltas[1:]]
        if finish := batch.finish:
            choices.append(self.choice(nothing, None, finish, delta={}))
        return choices

    def joined_content(self, parts: list[Fields]) -> Fields:
        texts: dict[str, list[str]] = {}
        calls: list[tuple[Fields, list[str]]] = []
        for key, value in (field for part in parts for field in part["delta"].items()):
            if key not in ("tool_calls", "function_call"):
                texts.setdefault(key, []).append(value)
                continue
            call = value[0] if key == "tool_calls" else {"type": "function", "function": value}
            if "name" in (inner := call.get("function") or call["custom"]):
                calls.append((call, []))
            else:
                calls[-1][1].extend(inner.values())
        message: Fields = {key: "".join(pieces) for key, pieces in texts.items()} | {"refusal": None}
        if not message["content"] and (calls or self._reasoning_field in message):
            message["content"] = None
        for call, pieces in calls:
            whole = call[kind := call["type"]] | {"input" if kind == "custom" else "arguments": "".join(pieces)}
            if self._has_functions:
                message["function_call"] = whole
            else:
                message.setdefault("tool_calls", []).append({"id": call["id"], "type": kind, kind: whole})
        return {"message": message}

    def _deltas(self, batch: Batch) -> list[Fields]:
        """Returns one `delta` object for each event that the client sees."""
        deltas: list[Fields] = []
        index = batch.choice
        for event in batch.events:
            if isinstance(event, PartStart):
                self._open[index] = event.kind
                if event.kind == "tool_call":
                    deltas.append(self._call_start(index, event))
            elif isinstance(event, PartDelta):
                if (kind := self._open[index]) == "text":
                    deltas.append({"content": event.text})
                elif kind == "tool_call":
                    deltas += self._call_delta(index, event.text)
                elif not self._hides_reasoning:
                    deltas.append({self._reasoning_field: event.text})
            elif isinstance(event, PartEnd) and (raw := self._raw_inputs.pop(index, None)) and (rest := raw.finish()):
                deltas.append(self._call(index, {"custom": {"input": rest}}))
        return deltas

    def _call(self, index: int, fields: Fields) -> Fields:
        if self._has_functions:
            return {"function_call": fields["function"]}
        return {"tool_calls": [{"index": self._last_call[index], **fields}]}

    def _call_start(self, index: int, start: PartStart) -> Fields:
        self._last_call[index] += 1
        kind, key = "function", "arguments"
        if start.name in self._custom_names:
            kind, key, self._raw_inputs[index] = "custom", "input", RawInput()
        return self._call(index, {"id": start.call_id, "type": kind, kind: {"name": start.name, key: ""}})

    def _call_delta(self, index: int, arguments: str) -> list[Fields]:
        if (raw := self._raw_inputs.get(index)) is None:
            return [self._call(index, {"function": {"arguments": arguments}})]
        return [self._call(index, {"custom": {"input": text}})] if (text := raw.feed(arguments)) else []

    def _logprobs(self, logprobs: list[TokenLogprob] | None) -> Fields | None:
        if logprobs is None or self._hides_reasoning:
            return None
        content = [self._token(entry.token) | {"top_logprobs": list(map(self._token, entry.top))} for entry in logprobs]
        return {"content": content, "refusal": None}

    def _token(self, token: Candidate) -> Fields:
        as_id = self.body.return_tokens_as_token_ids
        text = f"token_id:{token.token_id}" if as_id else token.data.decode(errors="replace")
        return {"token": text, "logprob": token.logprob, "bytes": list(token.data)}
