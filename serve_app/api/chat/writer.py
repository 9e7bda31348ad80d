"""Writing a Chat Completions reply."""

from deployments.contracts.events import Batch, Candidate, PartDelta, TokenLogprob
from deployments.contracts.prompt import Prompt
from serve_app.api.chat.reader import ChatBody
from serve_app.api.openai.writer import ChoicesWriter, Fields, finish_of


def _text(batch: Batch) -> str:
    return "".join([event.text for event in batch.events if isinstance(event, PartDelta)])


class ChatWriter(ChoicesWriter):
    id_prefix = "chatcmpl"
    chunk_object = "chat.completion.chunk"
    whole_object = "chat.completion"

    def __init__(self, body: ChatBody, prompt: Prompt, force_include_usage: bool) -> None:
        super().__init__(body, prompt, force_include_usage)
        last = body.messages[-1]
        self._echo = (last.content or "") if body.echo and last.role == "assistant" else ""
        self._prompt_ids = {"prompt_token_ids": prompt.sequences[0].prompt_ids} if body.return_token_ids else {}

    def open(self) -> bytes:
        delta = {"role": "assistant", "content": self._echo}
        choices = [self.choice(Batch(s.choice, [], []), None, None, delta=delta) for s in self.prompt.sequences]
        return self.chunk(choices[0], **self._prompt_ids) + b"".join(map(self.chunk, choices[1:]))

    def keep_alive(self) -> bytes:
        return self.chunk(self.choice(Batch(0, [], []), None, None, delta={}))

    def chunk_choices(self, batch: Batch) -> list[Fields]:
        choices = []
        if (text := _text(batch)) or batch.logprobs or self.body.return_token_ids:
            choices.append(self.choice(batch, self._logprobs(batch.logprobs), None, delta={"content": text}))
        if finish := finish_of(batch):
            choices.append(self.choice(Batch(batch.choice, [], []), None, finish, delta={}))
        return choices

    def whole_choice(self, batch: Batch) -> Fields:
        message = {"role": "assistant", "content": self._echo + _text(batch), "refusal": None}
        return self.choice(batch, self._logprobs(batch.logprobs), finish_of(batch), message=message)

    def whole(self, batches: list[Batch]) -> Fields:
        return super().whole(batches) | self._prompt_ids

    def _logprobs(self, logprobs: list[TokenLogprob] | None) -> Fields | None:
        if logprobs is None:
            return None
        content = [self._token(entry.token) | {"top_logprobs": list(map(self._token, entry.top))} for entry in logprobs]
        return {"content": content, "refusal": None}

    def _token(self, token: Candidate) -> Fields:
        as_id = self.body.return_tokens_as_token_ids
        text = f"token_id:{token.token_id}" if as_id else token.data.decode(errors="replace")
        return {"token": text, "logprob": token.logprob, "bytes": list(token.data)}
