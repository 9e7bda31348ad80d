"""The route `/v1/completions`."""

from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route

from deployments.contracts import request as neutral
from serve_app.api.common.cache_keys import with_session
from serve_app.api.completions.reader import CompletionsBody, read_completions
from serve_app.api.completions.writer import CompletionsWriter
from serve_app.http.body import read_body
from serve_app.http.replies import respond
from serve_app.pipeline.client import Pipeline
from serve_app.settings.application import Settings


def completions_routes(pipeline: Pipeline, settings: Settings) -> list[BaseRoute]:
    def read(data: dict[str, Any]) -> tuple[CompletionsBody, neutral.Request]:
        body = read_completions(data)
        return body, body.request(pipeline.model(body.model).name)

    async def create(http: Request) -> Response:
        body, request = await read_body(http, read)
        prompt = await pipeline.prepare(with_session(request, http.scope))
        return await respond(pipeline, prompt, CompletionsWriter(body, prompt, settings), body.stream)

    return [Route("/v1/completions", create, methods=["POST"])]
