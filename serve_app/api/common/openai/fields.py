"""The request fields that OpenAI's APIs share, with vLLM's additions."""

from typing import Annotated, Any, Literal

from msgspec.structs import replace
from pydantic import BeforeValidator, Field, model_validator

from deployments.contracts.errors import InvalidRequest
from deployments.contracts.request import Constraints, Decoding, Format, Input, Output, Request, Sampling
from serve_app.api.common.field_types import StopString, truncation_of
from serve_app.api.common.openai.formats import ResponseFormat, StructuredOutputs
from serve_app.api.common.unsupported import ENGINE_INTERNALS, Unsupported
from serve_app.settings.validation import Lenient

MAX_CHOICES = 1024
MAX_LOGPROBS = 20
_INT32 = 2**31
_INT64 = 2**63
_GUIDED = {name: f"guided_{name}" for name in ("json", "regex", "choice", "grammar")}

COMMON_UNSUPPORTED: Unsupported = {
    **ENGINE_INTERNALS,
    "best_of": (1,),
    "length_penalty": (1,),
    "logprob_token_ids": ([],),
    "repetition_detection": ({},),
    "return_token_offsets": (False,),
    "return_weight_versions": (False,),
    "routed_experts_prompt_start": (0,),
    "use_beam_search": (False,),
}


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


class StreamOptions(Lenient):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class SamplingFields(Lenient):
    model: str | None = None
    stream: bool = False
    seed: int | None = Field(None, ge=-_INT64, lt=_INT64)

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
    structured_outputs: StructuredOutputs | None = None

    priority: int = Field(0, ge=-_INT32, lt=_INT32)
    cache_salt: str | None = Field(None, min_length=1, max_length=1024)
    prompt_cache_key: Any = None
    session_id: Any = None
    """These two are only routing hints, so a value that is not a string is ignored instead of refused."""

    def neutral(
        self, model: str, inputs: list[Input], *, max_tokens: int | None, logprobs: int | None, constraints: Constraints
    ) -> Request:
        if max_tokens is not None and self.min_tokens > max_tokens:
            raise InvalidRequest(f"`min_tokens` is {self.min_tokens}, above the limit of {max_tokens}.", "min_tokens")
        return Request(
            model=model,
            inputs=inputs,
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
            ),
            constraints=constraints,
            cache_key=next((key for key in (self.prompt_cache_key, self.session_id) if isinstance(key, str)), None),
        )

    def answer_format(self, own: Format | None) -> Format | None:
        """Returns the reply's format: `own`, from the API's own field, or else the one in `structured_outputs`."""
        other = self.structured_outputs.neutral() if self.structured_outputs else None
        if own and other:
            raise InvalidRequest(f"`{own.param}` and `structured_outputs` cannot both be set.", "structured_outputs")
        return own or other

    def _sampling(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.model_fields_set.intersection(Sampling.__struct_fields__)}


class GenerationFields(SamplingFields):
    """The fields that Chat Completions and Completions share."""

    stream_options: StreamOptions | None = None
    n: int = Field(1, ge=1, le=128)
    echo: bool = False
    truncate_prompt_tokens: int | None = Field(None, ge=-1)
    truncation_side: Literal["left", "right"] = "left"
    response_format: ResponseFormat | None = None
    request_id: str | None = Field(None, min_length=1, max_length=256)
    return_token_ids: bool = False
    return_timings: bool = False
    return_tokens_as_token_ids: bool = False
    prompt_logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)
    bad_words: list[Annotated[str, Field(min_length=1, max_length=1000)]] | None = Field(None, max_length=64)

    @model_validator(mode="before")
    @classmethod
    def _guided_fields(cls, data: Any) -> Any:
        """vLLM's former names for the fields of `structured_outputs`."""
        if not isinstance(data, dict):
            return data
        given = {name: data[key] for name, key in _GUIDED.items() if data.get(key) is not None}
        own = data.get("structured_outputs") or {}
        return data | {"structured_outputs": given | own} if given and isinstance(own, dict) else data

    def with_choices(self, request: Request, add_special_tokens: bool) -> Request:
        if len(request.inputs) * self.n > MAX_CHOICES:
            raise InvalidRequest(f"`prompt` and `n` ask for more than {MAX_CHOICES} choices.", "prompt")
        if self.stream and self.prompt_logprobs:
            raise InvalidRequest("`prompt_logprobs` cannot be streamed.", "prompt_logprobs")
        if self.bad_words or self.prompt_logprobs is not None:
            scores = None if self.stream else self.prompt_logprobs
            request.decoding = replace(request.decoding, bad_words=self.bad_words or None, prompt_logprobs=scores)
        truncation = truncation_of(self.truncate_prompt_tokens, self.truncation_side)
        return replace(request, n=self.n, add_special_tokens=add_special_tokens, truncation=truncation)

    def format(self) -> Format | None:
        return self.answer_format(self.response_format.neutral() if self.response_format else None)
