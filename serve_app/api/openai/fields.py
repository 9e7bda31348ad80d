"""The request fields that Chat Completions and Completions share."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from deployments.contracts.errors import InvalidRequest
from deployments.contracts.request import Decoding, Format, Input, Output, Request, Sampling, Shape, Truncation
from serve_app.api.openai.formats import ResponseFormat, StructuredOutputs
from serve_app.validation import Lenient

MAX_CHOICES = 1024
MAX_LOGPROBS = 20
_INT32 = 2**31
_INT64 = 2**63


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


StopString = Annotated[str, Field(min_length=1, max_length=4096)]


class StreamOptions(Lenient):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class GenerationFields(Lenient):
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    n: int = Field(1, ge=1, le=128)
    seed: int | None = Field(None, ge=-_INT64, lt=_INT64)
    echo: bool = False

    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1, lt=_INT32)
    min_p: float | None = Field(None, ge=0, le=1)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    logit_bias: dict[int, float] | None = Field(None, max_length=1024)
    allowed_token_ids: list[int] | None = Field(None, min_length=1, max_length=1024)

    stop: Annotated[list[StopString], BeforeValidator(_as_list)] | None = Field(None, max_length=256)
    stop_token_ids: list[int] | None = Field(None, max_length=100)
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    min_tokens: int = Field(0, ge=0, lt=_INT32)
    skip_special_tokens: bool = True
    truncate_prompt_tokens: int | None = Field(None, ge=-1)
    truncation_side: Literal["left", "right"] = "left"

    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None

    priority: int = Field(0, ge=-_INT32, lt=_INT32)
    cache_salt: str | None = Field(None, min_length=1, max_length=1024)
    request_id: str | None = Field(None, min_length=1, max_length=256)
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False

    def neutral(
        self,
        model: str,
        inputs: list[Input],
        *,
        max_tokens: int | None,
        logprobs: int | None,
        add_special_tokens: bool,
        shape: Shape,
        echo: bool = False,
    ) -> Request:
        if max_tokens is not None and self.min_tokens > max_tokens:
            raise InvalidRequest(f"`min_tokens` is {self.min_tokens}, above the limit of {max_tokens}.", "min_tokens")
        if len(inputs) * self.n > MAX_CHOICES:
            raise InvalidRequest(f"`prompt` and `n` ask for more than {MAX_CHOICES} choices.", "prompt")
        return Request(
            model=model,
            inputs=inputs,
            n=self.n,
            max_tokens=max_tokens,
            seed=None if self.seed == -1 else self.seed,
            sampling=self._sampling(),
            decoding=Decoding(
                min_tokens=self.min_tokens,
                stop_token_ids=self.stop_token_ids or [],
                ignore_eos=self.ignore_eos,
                logit_bias={token: max(-100.0, min(100.0, bias)) for token, bias in (self.logit_bias or {}).items()},
                allowed_token_ids=self.allowed_token_ids,
                logprobs=logprobs,
                priority=self.priority,
                cache_salt=self.cache_salt,
            ),
            output=Output(
                stop=self.stop or [],
                include_stop=self.include_stop_str_in_output,
                skip_special_tokens=self.skip_special_tokens,
                echo=echo,
            ),
            shape=shape,
            add_special_tokens=add_special_tokens,
            truncation=self._truncation(),
        )

    def answer_format(self) -> Format | None:
        forms = [
            form for given in (self.response_format, self.structured_outputs) if given and (form := given.neutral())
        ]
        if len(forms) > 1:
            raise InvalidRequest("`response_format` and `structured_outputs` cannot both be set.", "structured_outputs")
        return forms[0] if forms else None

    def _sampling(self) -> dict[str, Any]:
        given = {name: getattr(self, name) for name in self.model_fields_set.intersection(Sampling.__struct_fields__)}
        # OpenAI allows a `top_p` of 0, which keeps only the likeliest token. vLLM does not.
        return given | {"top_p": 1.0, "top_k": 1} if self.top_p == 0 else given

    def _truncation(self) -> Truncation | None:
        tokens = self.truncate_prompt_tokens
        if tokens == 0:
            raise InvalidRequest("`truncate_prompt_tokens` must be positive, or -1.", "truncate_prompt_tokens")
        return None if tokens is None else Truncation(None if tokens == -1 else tokens, self.truncation_side)
