"""Reading a Completions request."""

from typing import Annotated, Any

from pydantic import Field, PlainValidator

from deployments.contracts.errors import InvalidRequest
from deployments.contracts.request import Constraints, Request
from serve_app.api.common.openai.fields import COMMON_UNSUPPORTED, MAX_LOGPROBS, GenerationFields
from serve_app.api.common.unsupported import Unsupported, refuse_unsupported
from serve_app.http.body import validated

UNSUPPORTED: Unsupported = {**COMMON_UNSUPPORTED, "prompt_embeds": (), "suffix": ("",), "thinking_token_budget": (-1,)}
_DEFAULT_MAX_TOKENS = 16


def _is_token_ids(value: Any) -> bool:
    return isinstance(value, list) and all(type(item) is int for item in value)


def _prompts(value: Any) -> list[str | list[int]]:
    if isinstance(value, str) or _is_token_ids(value):
        return [value]
    if isinstance(value, list) and all(isinstance(item, str) or _is_token_ids(item) for item in value):
        return value
    raise ValueError("it must be a string, a list of token ids, or a list of these")


class CompletionsBody(GenerationFields):
    prompt: Annotated[list[str | list[int]], PlainValidator(_prompts)]
    max_tokens: int | None = Field(None, ge=0)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)
    add_special_tokens: bool = True

    def request(self, model: str) -> Request:
        if self.max_tokens == 0 and not self.echo:
            raise InvalidRequest("`max_tokens` can be 0 only with `echo`.", "max_tokens")
        request = self.neutral(
            model,
            list(self.prompt),
            max_tokens=self.max_completion_tokens or self.max_tokens,
            logprobs=self.logprobs,
            constraints=Constraints(format=self.format()),
        )
        request.output.echo = self.echo
        return self.with_choices(request, self.add_special_tokens)


def read_completions(data: dict[str, Any]) -> CompletionsBody:
    # As in vLLM, an absent limit is OpenAI's default and a null one is the rest of the window.
    body = validated(CompletionsBody, {"max_tokens": _DEFAULT_MAX_TOKENS} | data)
    refuse_unsupported(data, {**UNSUPPORTED, "best_of": (body.n,)})
    return body
