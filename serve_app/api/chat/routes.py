"""The route `/v1/chat/completions`."""

from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route

from deployments.contracts import request as neutral
from serve_app.api.chat.reader import ChatBody, read_chat
from serve_app.api.chat.writer import ChatWriter
from serve_app.api.common.cache_keys import with_session
from serve_app.http.body import read_body
from serve_app.http.replies import respond
from serve_app.pipeline.client import Pipeline
from serve_app.settings.application import Settings


def chat_routes(pipeline: Pipeline, settings: Settings) -> list[BaseRoute]:
    def read(data: dict[str, Any]) -> tuple[ChatBody, neutral.Request]:
        body = read_chat(data, settings)
        return body, body.request(pipeline.model(body.model).name)

    async def create(http: Request) -> Response:
        body, request = await read_body(http, read, arrays=("messages", "tools"))
        prompt = await pipeline.prepare(with_session(request, http.scope))
        return await respond(pipeline, prompt, ChatWriter(body, prompt, settings), body.stream)

    return [Route("/v1/chat/completions", create, methods=["POST"])]
