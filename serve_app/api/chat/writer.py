"""Writing a Chat Completions reply."""

from deployments.contracts.events import Batch, Candidate, PartDelta, PartKind, PartStart, TokenLogprob
from deployments.contracts.prompt import Prompt
from serve_app.api.chat.reader import ChatBody
from serve_app.api.common.openai.choices_writer import ChoicesWriter, Fields
from serve_app.http.replies import HOLE, filled
from serve_app.settings.application import Settings


class ChatWriter(ChoicesWriter):
    id_prefix = "chatcmpl"
    chunk_object = "chat.completion.chunk"
    whole_object = "chat.completion"

    def __init__(self, body: ChatBody, prompt: Prompt, settings: Settings) -> None:
        super().__init__(body, prompt, settings)
        self._reasoning_field = settings.reasoning_field
        # As in vLLM, hidden reasoning also hides the tokens and log-probabilities that would give it away.
        self._hides_reasoning = not body.include_reasoning
        self.shows_token_ids = body.return_token_ids and not self._hides_reasoning
        self._open: dict[int, PartKind] = {}
        self._forms: dict[int, tuple[bytes, bytes] | None] = {}
        """For more text in each choice's open part."""
        self._last_call = [-1] * len(prompt.sequences)
        last = body.messages[-1]
        self._echo = (last.content or "") if body.echo and last.role == "assistant" else ""
        self._prompt_ids = {"prompt_token_ids": prompt.sequences[0].prompt_ids} if body.return_token_ids else {}

    def open(self) -> bytes:
        delta = {"role": "assistant", "content": self._echo}
        choices = [self.choice(Batch(s.choice, [], []), None, None, delta=delta) for s in self.prompt.sequences]
        return self.chunk(choices[0], **self._prompt_ids) + b"".join(map(self.chunk, choices[1:]))

    def keep_alive(self) -> bytes:
        return self.chunk(self.choice(Batch(0, [], []), None, None, delta={}))

    def write(self, batch: Batch) -> bytes:
        events = batch.events
        if len(events) == 1 and isinstance(event := events[0], PartDelta):
            if batch.choice not in self._forms:
                deltas = self._deltas(Batch(batch.choice, [], [PartDelta(HOLE)]))
                self._forms[batch.choice] = (
                    self.form(self.choice(batch, None, None, delta=deltas[0])) if deltas else None
                )
            if form := self._forms[batch.choice]:
                return filled(form, event.text)
        return super().write(batch)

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

    def whole_choice(self, batch: Batch) -> Fields:
        texts: dict[str, list[str]] = {"content": [self._echo]}
        calls: list[tuple[Fields, list[str]]] = []
        for delta in self._deltas(batch):
            [(key, value)] = delta.items()
            if key != "tool_calls":
                texts.setdefault(key, []).append(value)
            elif "id" in value[0]:
                calls.append((value[0], []))
            else:
                calls[-1][1].append(value[0]["function"]["arguments"])
        message: Fields = {
            "role": "assistant",
            **{key: "".join(parts) for key, parts in texts.items()},
            "refusal": None,
        }
        if not message["content"] and (calls or self._reasoning_field in message):
            message["content"] = None
        if calls:
            message["tool_calls"] = [
                {"id": call["id"], "type": "function", "function": call["function"] | {"arguments": "".join(arguments)}}
                for call, arguments in calls
            ]
        return self.choice(batch, self._logprobs(batch.logprobs), batch.finish, message=message)

    def _deltas(self, batch: Batch) -> list[Fields]:
        """Each has one field."""
        deltas: list[Fields] = []
        index = batch.choice
        for event in batch.events:
            if isinstance(event, PartStart):
                self._open[index] = event.kind
                self._forms.pop(index, None)
                if event.kind == "tool_call":
                    self._last_call[index] += 1
                    call = {"id": event.call_id, "type": "function", "function": {"name": event.name, "arguments": ""}}
                    deltas.append({"tool_calls": [{"index": self._last_call[index], **call}]})
            elif isinstance(event, PartDelta):
                if (kind := self._open[index]) == "text":
                    deltas.append({"content": event.text})
                elif kind == "tool_call":
                    deltas.append(
                        {"tool_calls": [{"index": self._last_call[index], "function": {"arguments": event.text}}]}
                    )
                elif not self._hides_reasoning:
                    deltas.append({self._reasoning_field: event.text})
        return deltas

    def whole(self, batches: list[Batch]) -> Fields:
        return super().whole(batches) | self._prompt_ids

    def _logprobs(self, logprobs: list[TokenLogprob] | None) -> Fields | None:
        if logprobs is None or self._hides_reasoning:
            return None
        content = [self._token(entry.token) | {"top_logprobs": list(map(self._token, entry.top))} for entry in logprobs]
        return {"content": content, "refusal": None}

    def _token(self, token: Candidate) -> Fields:
        as_id = self.body.return_tokens_as_token_ids
        text = f"token_id:{token.token_id}" if as_id else token.data.decode(errors="replace")
        return {"token": text, "logprob": token.logprob, "bytes": list(token.data)}
