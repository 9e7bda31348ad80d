"""The routes under `/v1/messages`."""

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route

from serve_app.access.sealing import Sealer
from serve_app.api.common.cache_keys import with_session
from serve_app.api.messages.reader import MessagesReader
from serve_app.api.messages.writer import MessagesWriter
from serve_app.http.body import read_body
from serve_app.http.replies import Json, respond
from serve_app.pipeline.client import Pipeline
from serve_app.settings.application import Settings

_ARRAYS = ("messages", "tools")


class MessageRoutes:
    def __init__(self, pipeline: Pipeline, settings: Settings, sealer: Sealer) -> None:
        self._pipeline = pipeline
        self._sealer = sealer
        self._reader = MessagesReader(sealer, settings.replace_media)

    def routes(self) -> list[BaseRoute]:
        return [
            Route("/v1/messages", self.create, methods=["POST"]),
            Route("/v1/messages/count_tokens", self.count_tokens, methods=["POST"]),
        ]

    async def create(self, http: Request) -> Response:
        body, conversation = await read_body(http, self._reader.read, arrays=_ARRAYS)
        request = body.request(self._pipeline.model(body.model).name, conversation)
        prompt = await self._pipeline.prepare(with_session(request, http.scope))
        return await respond(self._pipeline, prompt, MessagesWriter(body, prompt, self._sealer), body.stream)

    async def count_tokens(self, http: Request) -> Response:
        body, conversation = await read_body(http, self._reader.read_count, arrays=_ARRAYS)
        result = await self._pipeline.tokenize(self._pipeline.model(body.model).name, conversation, False, False)
        return Json({"input_tokens": len(result.token_ids)})
