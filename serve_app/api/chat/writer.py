"""Writing a Chat Completions reply."""

from deployments.contracts.events import Batch, Candidate, PartDelta, PartKind, PartStart, TokenLogprob
from deployments.contracts.prompt import Prompt
from serve_app.api.chat.reader import ChatBody
from serve_app.api.common.openai.choices_writer import ChoicesWriter
from serve_app.events import ApiEvent, Fields
from serve_app.settings.application import Settings


class ChatWriter(ChoicesWriter):
    id_prefix = "chatcmpl"
    chunk_object = "chat.completion.chunk"
    whole_object = "chat.completion"

    def __init__(self, body: ChatBody, prompt: Prompt, settings: Settings) -> None:
        super().__init__(body, prompt, settings)
        self._reasoning_field = settings.reasoning_field
        # As in vLLM, hiding the reasoning also hides the token ids and log-probabilities, which would reveal it.
        self._hides_reasoning = not body.include_reasoning
        self.shows_token_ids = body.return_token_ids and not self._hides_reasoning
        self._open: dict[int, PartKind] = {}
        self._last_call = [-1] * len(prompt.sequences)
        last = body.messages[-1]
        self._echo = (last.content or "") if body.echo and last.role == "assistant" else ""
        self._prompt_ids = {"prompt_token_ids": prompt.sequences[0].prompt_ids} if body.return_token_ids else {}

    def open(self) -> list[ApiEvent]:
        delta = {"role": "assistant", "content": self._echo}
        choices = [self.choice(Batch(s.choice, [], []), None, None, delta=delta) for s in self.prompt.sequences]
        return [self.chunk(choices[0], **self._prompt_ids), *map(self.chunk, choices[1:])]

    def keep_alive(self) -> list[ApiEvent]:
        return [self.chunk(self.choice(Batch(0, [], []), None, None, delta={}))]

    def collect(self, events: list[ApiEvent]) -> Fields:
        return super().collect(events) | self._prompt_ids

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
            if key != "tool_calls":
                texts.setdefault(key, []).append(value)
            elif "id" in value[0]:
                calls.append((value[0], []))
            else:
                calls[-1][1].append(value[0]["function"]["arguments"])
        message: Fields = {key: "".join(pieces) for key, pieces in texts.items()} | {"refusal": None}
        if not message["content"] and (calls or self._reasoning_field in message):
            message["content"] = None
        if calls:
            message["tool_calls"] = [
                {"id": call["id"], "type": "function", "function": call["function"] | {"arguments": "".join(arguments)}}
                for call, arguments in calls
            ]
        return {"message": message}

    def _deltas(self, batch: Batch) -> list[Fields]:
        """Returns one `delta` object for each event that the client sees."""
        deltas: list[Fields] = []
        index = batch.choice
        for event in batch.events:
            if isinstance(event, PartStart):
                self._open[index] = event.kind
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

    def _logprobs(self, logprobs: list[TokenLogprob] | None) -> Fields | None:
        if logprobs is None or self._hides_reasoning:
            return None
        content = [self._token(entry.token) | {"top_logprobs": list(map(self._token, entry.top))} for entry in logprobs]
        return {"content": content, "refusal": None}

    def _token(self, token: Candidate) -> Fields:
        as_id = self.body.return_tokens_as_token_ids
        text = f"token_id:{token.token_id}" if as_id else token.data.decode(errors="replace")
        return {"token": text, "logprob": token.logprob, "bytes": list(token.data)}
