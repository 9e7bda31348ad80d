"""Reading the requests for embeddings, reranking and scores."""

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BeforeValidator, Field, PlainValidator

from deployments.contracts.errors import InvalidRequest
from deployments.contracts.model import Pooling
from deployments.contracts.request import Decoding, Request
from serve_app.api.common.field_types import truncation_of
from serve_app.api.common.unsupported import Unsupported, refuse_unsupported
from serve_app.http.body import Body, validated
from serve_app.settings.validation import Lenient

MAX_INPUTS = 2048
UNSUPPORTED: Unsupported = {
    "chat_template": (),
    "chat_template_kwargs": ({},),
    "embed_dtype": ("float32",),
    "endianness": ("native", "little"),
    "instruction": ("",),
    "max_chunks_per_doc": (1,),
    "messages": (),
    "padding": ("do_not_pad",),
    "rank_fields": ([], ["text"]),
}
_PROMPT_NAMES = {"query": ("query",), "document": ("document", "passage", "corpus")}


def _inputs(given: Any) -> list[str | list[int]]:
    is_one = isinstance(given, str) or (isinstance(given, list) and given and type(given[0]) is int)
    inputs = [given] if is_one else given
    if not isinstance(inputs, list) or not 1 <= len(inputs) <= MAX_INPUTS:
        raise ValueError(f"it must be a string, a list of token ids, or a list of 1 to {MAX_INPUTS:,} of these")
    for index, item in enumerate(inputs):
        if not isinstance(item, str) and not (
            isinstance(item, list) and all(type(n) is int and 0 <= n < 2**31 for n in item)
        ):
            raise ValueError(f"its entry {index} must be a string or a list of token ids")
    return inputs


def _texts(given: Any) -> Any:
    entries = given if isinstance(given, list) else [given]
    return [entry["text"] if isinstance(entry, dict) and "text" in entry else entry for entry in entries]


Texts = Annotated[list[str], Field(min_length=1, max_length=MAX_INPUTS), BeforeValidator(_texts)]


class _Fields(Lenient):
    model: str | None = None
    truncate_prompt_tokens: int | None = Field(None, ge=-1)
    use_activation: bool = True
    priority: int = Field(0, ge=-(2**31), lt=2**31)
    cache_salt: str | None = Field(None, min_length=1, max_length=1024)

    def neutral(self, model: str, inputs: list[Any], side: Literal["left", "right"], **more: Any) -> Request:
        truncation = truncation_of(self.truncate_prompt_tokens, side)
        decoding = Decoding(priority=self.priority, cache_salt=self.cache_salt)
        return Request(model=model, inputs=inputs, decoding=decoding, truncation=truncation, **more)


class EmbeddingsBody(_Fields):
    input: Annotated[list[str | list[int]], PlainValidator(_inputs)]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(None, ge=1)
    input_type: str | None = Field(None, max_length=200, validation_alias=AliasChoices("input_type", "prompt_name"))
    add_special_tokens: bool = True
    truncation_side: Literal["left", "right"] = "right"

    def request(self, model: str, pooling: Pooling) -> Request:
        if self.dimensions and self.dimensions > pooling.dimensions:
            raise InvalidRequest(f"`dimensions` can be at most the model's {pooling.dimensions}.", "dimensions")
        prompt = self._prompt(pooling)
        inputs = [prompt + item if isinstance(item, str) else item for item in self.input]
        return self.neutral(model, inputs, self.truncation_side, add_special_tokens=self.add_special_tokens)

    def _prompt(self, pooling: Pooling) -> str:
        if self.input_type is None:
            return pooling.default_prompt
        kind = {"passage": "document"}.get(kind := self.input_type.removeprefix("search_"), kind)
        names = [name for name in (self.input_type, *_PROMPT_NAMES.get(kind, ())) if name in pooling.prompts]
        if not names and kind not in _PROMPT_NAMES:
            known = ", ".join(dict.fromkeys([*_PROMPT_NAMES, *pooling.prompts]))
            raise InvalidRequest(f"`input_type` must be one of {known}.", "input_type")
        return next(
            (pooling.prompts[name] for name in names if pooling.prompts[name]), "" if names else pooling.default_prompt
        )


class _PairFields(_Fields):
    max_tokens_per_query: int = Field(0, ge=0, lt=2**31)
    max_tokens_per_doc: int = Field(0, ge=0, lt=2**31)

    def pairs(self, model: str, queries: list[str], documents: list[str]) -> Request:
        limits = {"query_limit": self.max_tokens_per_query or None, "input_limit": self.max_tokens_per_doc or None}
        return self.neutral(model, documents, "right", queries=queries, **limits)


class RerankBody(_PairFields):
    query: str
    documents: Texts
    top_n: int = Field(0, ge=0)
    return_documents: bool = True

    def request(self, model: str, pooling: Pooling) -> Request:
        return self.pairs(model, [self.query], self.documents)


class ScoreBody(_PairFields):
    queries: Texts = Field(validation_alias=AliasChoices("queries", "text_1", "data_1"))
    documents: Texts = Field(validation_alias=AliasChoices("documents", "items", "text_2", "data_2"))

    def request(self, model: str, pooling: Pooling) -> Request:
        if len(self.queries) not in (1, len(self.documents)):
            raise InvalidRequest("There must be one query, or one for each document.", "queries")
        return self.pairs(model, self.queries, self.documents)


def read_pooling(schema: type[Body], data: dict[str, Any]) -> Body:
    refuse_unsupported(data, UNSUPPORTED)
    return validated(schema, data)
