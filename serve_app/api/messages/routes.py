"""The routes under `/v1/messages`."""

from functools import partial

from msgspec.structs import replace
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route

from deployments.contracts.events import Finish, Usage
from deployments.contracts.request import Conversation, Message
from serve_app.access.sealing import Sealer
from serve_app.api.common.cache_keys import with_session
from serve_app.api.common.side_calls import needs_summary, summarize, summary_text, warm
from serve_app.api.messages.context import cleared
from serve_app.api.messages.reader import MessagesReader
from serve_app.api.messages.writer import Context, MessagesWriter
from serve_app.http.body import read_body
from serve_app.http.replies import Json, finished_reply, respond
from serve_app.pipeline.client import Pipeline
from serve_app.settings.application import Settings

_ARRAYS = ("messages", "tools")


def _compacted(conversation: Conversation, summary: str, has_system: bool) -> Conversation:
    """The conversation as the client will send it from now on, with the summary in place of its messages."""
    system = [first] if has_system and (first := conversation.messages[0]).role == "system" else []
    return replace(conversation, messages=[*system, Message("user", summary_text(summary))], ending="new_turn")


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
        model, pipeline = self._pipeline.model(body.model).name, self._pipeline
        edited = await cleared(conversation, body.context_management, partial(self._count, model))
        request, summary = with_session(body.request(model, edited.conversation), http.scope), None
        compact = body.context_management.compact if body.context_management else None
        if body.compaction or (compact and await needs_summary(pipeline, request, compact.trigger.value)):
            asking = body.compaction or compact
            summary = await summarize(pipeline, request, asking.instructions if asking else None)
            if compact is None or compact.pause_after_compaction:
                writer = MessagesWriter(body, summary.prompt, self._sealer, Context(edited.applied, summary, True))
                return finished_reply(writer, Finish("stop", None, Usage()), body.stream)
            request = replace(request, inputs=[_compacted(edited.conversation, summary.text, bool(body.system))])
        prompt = await pipeline.prepare(request)
        writer = MessagesWriter(body, prompt, self._sealer, Context(edited.applied, summary))
        if body.max_tokens == 0:
            return finished_reply(writer, Finish("length", None, await warm(pipeline, prompt)), body.stream)
        return await respond(pipeline, prompt, writer, body.stream)

    async def count_tokens(self, http: Request) -> Response:
        body, conversation = await read_body(http, self._reader.read_count, arrays=_ARRAYS)
        count = partial(self._count, self._pipeline.model(body.model).name)
        edited = await cleared(conversation, body.context_management, count)
        tokens = await count(edited.conversation)
        original = {"context_management": {"original_input_tokens": tokens + edited.cleared_tokens}}
        return Json({"input_tokens": tokens} | (original if body.context_management else {}))

    async def _count(self, model: str, conversation: Conversation) -> int:
        return len((await self._pipeline.tokenize(model, conversation, False, False)).token_ids)
