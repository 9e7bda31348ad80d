"""The route `/v1/chat/completions`."""

from functools import partial
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route

from deployments.contracts import request as neutral
from serve_app.api.chat.reader import ChatBody, read_chat
from serve_app.api.chat.stored import ToStore
from serve_app.api.chat.writer import ChatWriter
from serve_app.api.common.cache_keys import with_session
from serve_app.http.body import read_body
from serve_app.http.replies import Keeper, respond
from serve_app.pipeline.client import Pipeline
from serve_app.settings.application import Settings
from serve_app.store.database import Database
from serve_app.telemetry import request_log


def chat_routes(pipeline: Pipeline, settings: Settings, database: Database | None) -> list[BaseRoute]:
    def read(data: dict[str, Any]) -> tuple[ChatBody, neutral.Request, ToStore | None]:
        body = read_chat(data, settings)
        to_store = ToStore(request_log.key(), data) if body.store is True and database else None
        return body, body.request(pipeline.model(body.model).name), to_store

    async def create(http: Request) -> Response:
        body, request, to_store = await read_body(http, read, arrays=("messages", "tools"))
        if to_store and database:
            await database.admit()
        prompt = await pipeline.prepare(with_session(request, http.scope))
        writer, keeper = ChatWriter(body, prompt, settings), None
        if to_store and database:
            keeper = Keeper(writer.unstreamed(), partial(to_store.save, database, settings.response_ttl_days * 86400))
        return await respond(pipeline, prompt, writer, body.stream, keeper)

    return [Route("/v1/chat/completions", create, methods=["POST"])]
