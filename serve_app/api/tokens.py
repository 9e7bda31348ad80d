"""The routes `/tokenize` and `/detokenize`, with vLLM's request and response bodies."""

from functools import partial
from typing import Any

from pydantic import Field
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route

from deployments.contracts.calls import Detokenized
from deployments.contracts.errors import InvalidRequest
from deployments.contracts.request import Input
from serve_app.api.chat.reader import ConversationFields
from serve_app.api.common.media import places_of
from serve_app.api.common.unsupported import refuse_unsupported
from serve_app.http.body import read_body, validated
from serve_app.http.replies import Json
from serve_app.pipeline.client import Pipeline
from serve_app.settings.application import Settings
from serve_app.settings.validation import Lenient

MAX_DETOKENIZED = 2**20
_MAX_INLINE_TOKENS = 2**17


class _TokenizeFields(Lenient):
    model: str | None = None
    return_token_strs: bool = False


class TokenizeText(_TokenizeFields):
    prompt: str
    add_special_tokens: bool = True

    def input(self) -> Input:
        return self.prompt


class TokenizeChat(_TokenizeFields, ConversationFields):
    def input(self) -> Input:
        return self.conversation()


class DetokenizeBody(Lenient):
    model: str | None = None
    tokens: list[int] = Field(max_length=MAX_DETOKENIZED)
    return_pieces: bool = False


def read_tokenize(data: dict[str, Any], settings: Settings) -> TokenizeText | TokenizeChat:
    refuse_unsupported(data, {"chat_template": ()})
    if data.get("messages") is not None:
        return validated(TokenizeChat, data, settings)
    if data.get("prompt") is None:
        raise InvalidRequest("`prompt` or `messages` is required.", "prompt")
    return validated(TokenizeText, data)


def _text_reply(result: Detokenized) -> Response:
    reply: dict[str, Any] = {"prompt": result.text}
    if result.pieces is not None:
        reply["pieces"] = [{"text": text, "control": is_control} for text, is_control in result.pieces]
    return Json(reply)


def token_routes(pipeline: Pipeline, settings: Settings) -> list[BaseRoute]:
    async def tokenize(http: Request) -> Response:
        body = await read_body(http, partial(read_tokenize, settings=settings), arrays=("messages", "tools"))
        model = pipeline.model(body.model, None)
        result = await pipeline.tokenize(model.name, body.input(), body.add_special_tokens, body.return_token_strs)
        count = len(result.token_ids)
        reply: dict[str, Any] = {"count": count, "max_model_len": model.max_model_len, "tokens": result.token_ids}
        reply |= {"token_strs": result.spellings} | ({"images": places_of(result.images)} if result.images else {})
        return await pipeline.in_thread(Json, reply) if count > _MAX_INLINE_TOKENS else Json(reply)

    async def detokenize(http: Request) -> Response:
        body = await read_body(http, partial(validated, DetokenizeBody))
        model = pipeline.model(body.model, None).name
        result = await pipeline.detokenize(model, body.tokens, body.return_pieces)
        return await pipeline.in_thread(_text_reply, result) if result.pieces else _text_reply(result)

    return [Route("/tokenize", tokenize, methods=["POST"]), Route("/detokenize", detokenize, methods=["POST"])]
