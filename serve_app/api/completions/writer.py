"""Writing a Completions reply."""

from deployments.contracts.events import Batch, Candidate, Echo, PartDelta, TokenLogprob
from deployments.contracts.prompt import Prompt
from serve_app.api.common.openai.choices_writer import ChoicesWriter
from serve_app.api.completions.reader import CompletionsBody
from serve_app.events import ApiEvent, Fields
from serve_app.settings.application import Settings


class CompletionsWriter(ChoicesWriter):
    id_prefix = "cmpl"
    chunk_object = whole_object = "text_completion"

    def __init__(self, body: CompletionsBody, prompt: Prompt, settings: Settings) -> None:
        super().__init__(body, prompt, settings)
        self._inputs = body.prompt
        self._offsets: dict[int, int] = {}
        """For each choice that has begun, the offset at which its generated text starts, after any echoed prompt."""

    def open(self) -> list[ApiEvent]:
        return []

    def keep_alive(self) -> list[ApiEvent]:
        return [self.chunk(self.choice(Batch(0, [], []), None, None, text=""))]

    def chunk_choices(self, batch: Batch) -> list[Fields]:
        return [self._chunk_choice(batch)] if batch.events or batch.logprobs or self.body.return_token_ids else []

    def joined_content(self, parts: list[Fields]) -> Fields:
        prompt_ids = {"prompt_token_ids": parts[0]["prompt_token_ids"]} if self.body.return_token_ids else {}
        return {
            "text": "".join(part["text"] for part in parts),
            **prompt_ids,
            **self.prompt_logprobs(parts[0]["index"]),
        }

    def _chunk_choice(self, batch: Batch) -> Fields:
        extra = {}
        if batch.choice not in self._offsets:
            self._offsets[batch.choice] = 0
            if self.body.return_token_ids:
                extra["prompt_token_ids"] = self.prompt.sequences[batch.choice].prompt_ids
        pieces = []
        scored: list[tuple[TokenLogprob, int]] = []
        for event in batch.events:
            if isinstance(event, Echo) and self.body.echo:
                pieces.append(self._prompt_text(batch.choice, event))
                self._offsets[batch.choice] = len(pieces[0])
                scored += [(entry, 0) for entry in event.logprobs or ()]
            elif isinstance(event, PartDelta):
                pieces.append(event.text)
        scored += [(entry, self._offsets[batch.choice]) for entry in batch.logprobs or ()]
        logprobs = None if batch.logprobs is None else self._logprobs(scored)
        return self.choice(batch, logprobs, batch.finish, text="".join(pieces), **extra)

    def _prompt_text(self, choice: int, echo: Echo) -> str:
        """Returns the prompt to echo.

        The client's text is preferred, because decoding may add a BOS or normalise it.
        """
        given = self._inputs[choice // self.body.n]
        return given if isinstance(given, str) and self.body.truncate_prompt_tokens is None else echo.text

    def _logprobs(self, scored: list[tuple[TokenLogprob, int]]) -> Fields:
        return {
            "tokens": [self._token(entry.token) for entry, _ in scored],
            "token_logprobs": [entry.token.logprob for entry, _ in scored],
            "top_logprobs": [self._top(entry) for entry, _ in scored],
            "text_offset": [start + entry.offset for entry, start in scored],
        }

    def _top(self, entry: TokenLogprob) -> Fields | None:
        if entry.token.logprob is None:
            return None
        return {
            self._token(token): token.logprob for token in (*entry.top[: self.prompt.decoding.logprobs], entry.token)
        }

    def _token(self, token: Candidate) -> str:
        if self.body.return_tokens_as_token_ids:
            return f"token_id:{token.token_id}"
        try:
            return token.data.decode()
        except UnicodeDecodeError:  # OpenAI's spelling for part of a character.
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token.data)
