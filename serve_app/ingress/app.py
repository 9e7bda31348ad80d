"""The routes."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp

from deployments.contracts import request as neutral
from deployments.contracts.errors import BatonError, InvalidRequest
from deployments.contracts.prompt import Prompt
from serve_app.api.chat.reader import ChatBody, read_chat
from serve_app.api.chat.writer import ChatWriter
from serve_app.api.common.cache_keys import with_session
from serve_app.api.completions.reader import CompletionsBody, read_completions
from serve_app.api.completions.writer import CompletionsWriter
from serve_app.api.messages.routes import MessageRoutes
from serve_app.api.models import ModelRoutes
from serve_app.api.responses.conversations import ConversationRoutes
from serve_app.api.responses.routes import ResponseRoutes
from serve_app.api.tokens import DetokenizeBody, read_tokenize
from serve_app.http.admission import admit
from serve_app.http.auth import require_key
from serve_app.http.body import read_body, validated
from serve_app.http.errors import error_response
from serve_app.http.origins import check_origin
from serve_app.http.replies import Json, Writer, respond
from serve_app.http.sending import keep_servers_send
from serve_app.ingress.operations import operation_routes
from serve_app.ingress.services import Services
from serve_app.pipeline.client import Pipeline
from serve_app.settings.application import Settings
from serve_app.telemetry.request_log import logged

Body = TypeVar("Body", ChatBody, CompletionsBody)


class _Routes:
    def __init__(self, pipeline: Pipeline, settings: Settings) -> None:
        self._pipeline = pipeline
        self._settings = settings

    async def chat(self, http: Request) -> Response:
        return await self._generate(http, partial(read_chat, settings=self._settings), ChatWriter)

    async def completions(self, http: Request) -> Response:
        return await self._generate(http, read_completions, CompletionsWriter)

    async def _generate(
        self,
        http: Request,
        read: Callable[[dict[str, Any]], Body],
        make_writer: Callable[[Body, Prompt, Settings], Writer],
    ) -> Response:
        def read_all(data: dict[str, Any]) -> tuple[Body, neutral.Request]:
            body = read(data)
            return body, body.request(self._pipeline.model(body.model).name)

        body, request = await read_body(http, read_all)
        prompt = await self._pipeline.prepare(with_session(request, http.headers))
        return await respond(self._pipeline, prompt, make_writer(body, prompt, self._settings), body.stream)

    async def tokenize(self, http: Request) -> Response:
        body = await read_body(http, partial(read_tokenize, settings=self._settings))
        model = self._pipeline.model(body.model)
        result = await self._pipeline.tokenize(
            model.name, body.input(), body.add_special_tokens, body.return_token_strs
        )
        return Json(
            {
                "count": len(result.token_ids),
                "max_model_len": model.max_model_len,
                "tokens": result.token_ids,
                "token_strs": result.spellings,
            }
        )

    async def detokenize(self, http: Request) -> Response:
        body = await read_body(http, partial(validated, DetokenizeBody))
        model = self._pipeline.model(body.model).name
        reply: dict[str, Any] = {"prompt": await self._pipeline.detokenize(model, body.tokens)}
        if body.return_pieces:
            reply["pieces"] = [
                {"text": text, "control": mark} for text, mark in await self._pipeline.pieces(model, body.tokens)
            ]
        return Json(reply)


async def _on_error(http: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        refusal = InvalidRequest(f"{error.detail}: {http.method} {http.scope['path'][:200]}")
        return error_response(http.scope, refusal, error.status_code, error.headers)
    known = error if isinstance(error, BatonError) else BatonError("The server failed on this request.")
    return error_response(http.scope, known)


class _App(Starlette):
    def build_middleware_stack(self) -> ASGIApp:
        return keep_servers_send(super().build_middleware_stack())


def make_app(services: Services) -> Starlette:
    pipeline, settings, state = services.pipeline, services.settings, services.state
    routes = _Routes(pipeline, settings)
    return _App(
        routes=[
            Route("/v1/chat/completions", routes.chat, methods=["POST"]),
            Route("/v1/completions", routes.completions, methods=["POST"]),
            Route("/tokenize", routes.tokenize, methods=["POST"]),
            Route("/detokenize", routes.detokenize, methods=["POST"]),
            *operation_routes(services),
            *ResponseRoutes(pipeline, settings, state, services.quotas).routes(),
            *MessageRoutes(pipeline, settings, state.sealer).routes(),
            *ModelRoutes(pipeline.catalogue, services.cluster).routes(),
            *ConversationRoutes(settings, state).routes(),
        ],
        middleware=[
            Middleware(logged, settings.log_token_ids),
            Middleware(
                check_origin, settings.cors_origins, is_private=not services.keys and not settings.allow_keyless
            ),
            Middleware(require_key, services.keys),
            Middleware(services.active_requests.middleware),
            Middleware(admit, services.quotas),
        ],
        exception_handlers=dict.fromkeys((BatonError, HTTPException, Exception), _on_error),
    )
