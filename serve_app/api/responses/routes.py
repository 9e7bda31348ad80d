"""The routes under `/v1/responses`."""

import asyncio
import time
from functools import partial
from typing import NamedTuple

import msgspec
from msgspec.structs import replace
from pydantic import Field
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route, WebSocketRoute
from starlette.websockets import WebSocket

from deployments.contracts import request as neutral
from deployments.contracts.errors import BatonError, InvalidRequest
from serve_app.api.common.cache_keys import with_session
from serve_app.api.common.paging import item_list, read_page, rest_of
from serve_app.api.common.side_calls import needs_summary, summarize, warm
from serve_app.api.responses.backend import ResponsesBackend, previous_not_found
from serve_app.api.responses.compaction import compaction_item, outlasts_compaction
from serve_app.api.responses.ids import checked_id, not_found, with_ids
from serve_app.api.responses.items import ItemReader
from serve_app.api.responses.reader import ParsedRequest, read_responses
from serve_app.api.responses.socket_memory import Remembered, SocketMemory
from serve_app.api.responses.streams import LiveStream, StoredStream
from serve_app.api.responses.writer import usage_fields
from serve_app.http.admission import release_slot
from serve_app.http.auth import owner
from serve_app.http.body import read_body, validated
from serve_app.http.errors import error_response
from serve_app.http.replies import Json
from serve_app.http.sockets import Session, Turn, turn_of
from serve_app.pipeline.client import Pipeline
from serve_app.runs.manager import Outcome
from serve_app.runs.plan import Plan
from serve_app.runs.run import Run, prepare
from serve_app.settings.application import Settings
from serve_app.settings.validation import Lenient
from serve_app.store import conversations, responses, runs
from serve_app.store.drafts import Draft
from serve_app.store.errors import StoreError
from serve_app.store.packing import Packer
from serve_app.store.records import Item, NewResponse, StoredResponse, new_id
from serve_app.telemetry import request_log
from serve_app.tools.loop import ToolLoop
from serve_app.tools.records import LoopPlan
from serve_app.tools.session import ToolSession

_MAX_INLINE_ITEMS = 2000


class _Retrieval(Lenient):
    stream: bool = False
    starting_after: int = Field(-1, ge=-1, lt=2**31)


class _Read(NamedTuple):
    parsed: ParsedRequest
    new: NewResponse
    request: neutral.Request
    remembered: Remembered | None
    """What its WebSocket kept of the previous response. The input of `new` begins with that."""


def _shown(stored: StoredResponse) -> Response:
    if stored.is_running:
        return Json(msgspec.json.decode(stored.body) | {"status": stored.status})
    return Response(stored.body, media_type="application/json")


class ResponseRoutes:
    def __init__(self, pipeline: Pipeline, settings: Settings, backend: ResponsesBackend) -> None:
        self._pipeline = pipeline
        self._backend = backend
        self._items = ItemReader(settings, backend.sealer, "input")
        self._memory = SocketMemory()

    def routes(self) -> list[BaseRoute]:
        return [
            Route("/v1/responses", self.create, methods=["POST"]),
            Route("/v1/responses", self.refuse_upgrade),
            WebSocketRoute("/v1/responses", self.socket),
            Route("/v1/responses/input_tokens", self.input_tokens, methods=["POST"]),
            Route("/v1/responses/compact", self.compact, methods=["POST"]),
            Route("/v1/responses/{id}", self.retrieve),
            Route("/v1/responses/{id}", self.delete, methods=["DELETE"]),
            Route("/v1/responses/{id}/cancel", self.cancel, methods=["POST"]),
            Route("/v1/responses/{id}/input_items", self.input_items),
        ]

    async def create(self, http: Request) -> Response:
        read, backend, turn = await self._read(http), self._backend, turn_of(http.scope)
        body, new = read.parsed.body, read.new
        request_log.note_id(new.id, is_reply=True)
        if body.conversation:
            request_log.note_id(body.conversation)
        is_stored, is_streamed = backend.is_on and body.store is not False, body.stream or turn is not None
        if body.background and (turn or read.parsed.wants_compaction or not read.parsed.wants_reply):
            raise InvalidRequest("`background` needs a request over HTTP that asks for a reply.", "background")
        if is_stored or body.background:
            await backend.database.admit()
        run = await self._run(read, is_stored, has_events=is_streamed or body.background)
        if body.background:
            run.writer.open()
            await backend.manager.begin(run, new)
            release_slot(http.scope)
            encoded = msgspec.json.encode(run.plan.envelope)
            return StoredStream(backend.manager.poller, new.id, encoded, -1) if body.stream else Json(run.plan.envelope)
        if is_streamed:
            conclude = partial(self._conclude_turn, run, read, turn) if turn else partial(self._conclude, run, None)
            return LiveStream(run, self._pipeline, (backend.manager, new) if is_stored else None, conclude)
        # The client does not learn the id until the end, so an unstreamed response is stored in one write.
        error = None
        try:
            await run.generate(self._pipeline)
        except BatonError as failure:
            if not run.has_called_tools:
                raise
            error = failure
        response, error = await self._conclude(run, new if is_stored else None, error)
        # On an error status the SDKs would send the request again, and the tools would run twice.
        if error and not run.has_called_tools:
            raise error
        request_log.note_error(error)
        return Json(response)

    async def input_tokens(self, http: Request) -> Response:
        parsed, new, request, _ = await self._read(http)
        if plan := await self._loop_plan(parsed, new, request):
            loop, session = ToolLoop(plan), self._session(parsed, new, plan)
            try:
                for listing in await asyncio.gather(*map(session.list, loop.unlisted)):
                    loop.add_listing(listing)
            finally:
                session.close(has_ended=True)
            request = loop.request()
        if request.truncation:
            count = (await prepare(self._pipeline, request)).sequences[0].prompt_length
        else:
            count = len((await self._pipeline.tokenize(request.model, request.inputs[0], False, False)).token_ids)
        return Json({"object": "response.input_tokens", "input_tokens": count})

    async def refuse_upgrade(self, http: Request) -> Response:
        """Answers an upgrade that a proxy did not pass on. On a 426, Codex falls back to HTTP at once."""
        return error_response(
            http.scope, InvalidRequest("Open a WebSocket on this path, or POST a request to it."), 426
        )

    async def socket(self, socket: WebSocket) -> None:
        await Session(socket).run()

    async def compact(self, http: Request) -> Response:
        _, new, request, _ = await self._read(http)
        request_log.note_id(new.id, is_reply=True)
        summary = await summarize(self._pipeline, request)
        output = [item for item in new.history.items + new.input if outlasts_compaction(item)]
        output.append(compaction_item(summary.text, self._backend.sealer, new.id))
        head = {"id": new.id, "object": "response.compaction", "created_at": int(time.time())}
        return Json(head | {"output": output, "usage": usage_fields([summary.usage])})

    async def retrieve(self, http: Request) -> Response:
        query = validated(_Retrieval, dict(http.query_params))
        stored = await self._stored(http)
        if not query.stream:
            return _shown(stored)
        if not stored.background:
            raise InvalidRequest("Only a response that was created with `background` can be streamed again.", "stream")
        return StoredStream(self._backend.manager.poller, self._id(http), stored.body, query.starting_after)

    async def cancel(self, http: Request) -> Response:
        stored = await self._stored(http)
        if not stored.background:
            raise InvalidRequest("Only a response that was created with `background` can be cancelled.")
        if stored.is_running:
            await self._backend.manager.cancel(self._id(http))
        # Another cancellation may have taken the run from this one.
        while (stored := await self._stored(http)).is_running:
            await asyncio.sleep(0.2)
            if (await self._stored(http)).is_running:
                await self._backend.manager.cancel(self._id(http))
        return _shown(stored)

    async def delete(self, http: Request) -> Response:
        response_id = self._id(http)
        if await self._backend.database.read(runs.is_in_background, owner(http), response_id):
            await self._backend.manager.cancel(response_id)  # That charges for it.
        if not await self._backend.database.write(responses.remove, owner(http), response_id):
            raise not_found("resp", http.path_params["id"])
        self._backend.manager.abandon(response_id)
        return Json({"id": response_id, "object": "response", "deleted": True})

    async def input_items(self, http: Request) -> Response:
        page = read_page(http)
        found = await self._backend.database.read(self._backend.contexts.of_response, owner(http), self._id(http))
        if found is None:
            raise not_found("resp", http.path_params["id"])
        if (items := rest_of(found[0], page)) is None:
            raise not_found("item", http.query_params["after"], "after")
        return item_list(items, page.limit)

    def _id(self, http: Request) -> str:
        return checked_id("resp", http.path_params["id"], "response_id")

    async def _stored(self, http: Request) -> StoredResponse:
        response_id = self._id(http)
        if (stored := await self._backend.database.read(responses.get, owner(http), response_id)) is None:
            raise not_found("resp", http.path_params["id"])
        return stored

    async def _read(self, http: Request) -> _Read:
        backend = self._backend
        read = partial(read_responses, items=self._items, registry=backend.registry, has_store=backend.is_on)
        parsed = await read_body(http, read, arrays=("input", "tools"))
        body, response_id, turn = parsed.body, new_id("resp"), turn_of(http.scope)
        model = self._pipeline.model(body.model).name
        remembered = self._memory.recall(turn, previous_id := body.previous_response_id)
        if turn and previous_id and not (remembered or backend.is_on):
            raise previous_not_found(previous_id)
        history = await backend.history(owner(http), None if remembered else previous_id, body.conversation)
        kept = remembered.items if remembered else []
        known = [item for item in kept if "id" in item] if remembered else history.items
        items = kept + await backend.resolved(owner(http), parsed.input, "input", known)

        def convert() -> _Read:
            parsed.settle(history.items + items)
            named = with_ids(items, history.items, response_id)
            new = NewResponse(response_id, owner(http), body.background, history, named, items)
            return _Read(parsed, new, with_session(parsed.request(model, new, backend.sealer), http.scope), remembered)

        is_long = len(history.items) + len(items) > _MAX_INLINE_ITEMS
        return await self._pipeline.in_thread(convert) if is_long else convert()

    async def _run(self, read: _Read, is_stored: bool, has_events: bool) -> Run:
        """Does all that comes before the reply, and returns the run. It has ended if no reply is wanted."""
        (parsed, new, request, _), pipeline, sealer = read, self._pipeline, self._backend.sealer
        body, made, loop, usage, spent = parsed.body, list[Item](), None, None, {}
        limit = body.context_management[0].compact_threshold if body.context_management else None
        if parsed.wants_compaction or (limit and await needs_summary(pipeline, request, limit)):
            text, prompt, usage = await summarize(pipeline, request)
            made = [compaction_item(text, sealer, new.id)]
            request = replace(parsed.request(request.model, new, sealer, made), cache_key=request.cache_key)
        if not parsed.wants_compaction:
            loop = await self._loop_plan(parsed, new, request)
            prompt = await prepare(pipeline, ToolLoop(loop).request() if loop else request)
            spent = {"compaction_usage": usage_fields([usage])} if usage else {}
            usage = None if parsed.wants_reply else await warm(pipeline, prompt)
        envelope = parsed.envelope(new.id, request.model, prompt.sampling, is_stored) | {"output": made} | spent
        plan = Plan(
            envelope, prompt, parsed.toolset.client_tools, new.input if body.conversation else [], loop, new.owner
        )
        run = Run(plan, self._backend.make_writer, has_events=has_events)
        run.packer = Packer.of(envelope) if is_stored or body.background else None
        run.session = self._session(parsed, new, loop) if loop else None
        if usage:
            run.writer.end_without_reply(usage)
        return run

    async def _loop_plan(self, parsed: ParsedRequest, new: NewResponse, request: neutral.Request) -> LoopPlan | None:
        sources, earlier = parsed.toolset.sources, new.history.items
        approved = list(sources.approved(earlier, new.input))
        if not sources.by_label:
            return None
        limits = self._backend.registry.limits(
            parsed.body.max_tool_calls, self._pipeline.model(request.model).max_model_len
        )
        known = await sources.with_known_tools(earlier + new.input)
        return LoopPlan(request, known, parsed.toolset.picks, approved, limits)

    def _session(self, parsed: ParsedRequest, new: NewResponse, loop: LoopPlan) -> ToolSession:
        addresses, sees = parsed.toolset.sources.addresses, self._pipeline.model(loop.request.model).vision is not None
        return ToolSession(self._backend.registry, new.id, addresses, loop.limits.characters, sees)

    async def _conclude_turn(self, run: Run, read: _Read, turn: Turn, error: BatonError | None) -> Outcome:
        response, error = await self._conclude(run, None, error)
        if error is None:
            given, output = read.new.history.items + read.new.given, run.writer.history_items(response)
            self._memory.keep(turn, run.id, given, output, read.remembered)
        return response, error

    async def _conclude(self, run: Run, new: NewResponse | None, error: BatonError | None) -> Outcome:
        """Ends a foreground response that holds no lease, and stores it if `new` is given."""
        response = run.writer.final(error)
        if new or response["conversation"]:
            database, ending = self._backend.database, run.final_record(response, self._backend.manager.keep_s)
            try:
                if new and run.packer:
                    await database.write(responses.save, (Draft(new, run.packer), ending))
                elif ending.conversation_id:
                    await database.write(conversations.append, ending.conversation_id, ending.conversation_items)
            except StoreError as failure:
                return run.writer.final(failure), failure
        return response, error
