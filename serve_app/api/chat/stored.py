"""Chat completions with `store: true`, and the routes that read them."""

import asyncio
import re
from functools import partial
from typing import Any

import msgspec
from pydantic import Field
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route

from deployments.contracts.errors import InvalidRequest
from serve_app.api.common.field_types import Metadata
from serve_app.api.common.paging import item_list, read_page, rest_of
from serve_app.api.common.store import needed
from serve_app.errors import NotFound
from serve_app.events import Fields
from serve_app.http.auth import owner
from serve_app.http.body import read_body, validated
from serve_app.http.elements import parsed
from serve_app.http.replies import Json
from serve_app.settings.validation import Lenient
from serve_app.store import completions
from serve_app.store.database import Database
from serve_app.store.drafts import MAX_SHARED_ITEMS
from serve_app.store.shared import TextList


class MetadataBody(Lenient):
    metadata: Metadata = Field(default_factory=dict)


class _Filter(MetadataBody):
    model: str | None = Field(None, max_length=1000, pattern="^[^\0]*$")


class ToStore:
    """What is kept of a request until its reply can be stored. An agent's turns share their messages in the store."""

    def __init__(self, key: str, data: dict[str, Any]) -> None:
        self._owner = key
        self._metadata = validated(MetadataBody, {"metadata": data.get("metadata")}).metadata
        given = data.get("messages") or [{"role": "user", "content": data["prompt"]}]
        if len(given) > MAX_SHARED_ITEMS:
            raise InvalidRequest(f"With `store`, a request can have {MAX_SHARED_ITEMS:,} messages.", "messages")
        self._messages = TextList(key, [parsed(each, "messages", index) for index, each in enumerate(given)])

    async def save(self, database: Database, keep_s: float, completion: Fields) -> None:
        kept = completion | {"metadata": self._metadata}
        await database.write(completions.save, self._owner, kept, self._messages, keep_s)


def _not_found(given: str, param: str | None = None) -> NotFound:
    return NotFound(f"There is no stored chat completion with the id {given[:100]!r}.", param)


def _shown_messages(texts: list[bytes], completion_id: str) -> list[Fields]:
    shown = []
    for index, message in enumerate(map(msgspec.json.decode, texts)):
        parts = content if isinstance(content := message.get("content"), list) else None
        text = content if isinstance(content, str) else None
        shown.append(message | {"id": f"{completion_id}-{index}", "content": text, "content_parts": parts})
    return shown


class StoredCompletionRoutes:
    def __init__(self, database: Database | None) -> None:
        self._database = database

    def routes(self) -> list[BaseRoute]:
        return [
            Route("/v1/chat/completions", self.list_all),
            Route("/v1/chat/completions/{id:path}/messages", self.messages),
            Route("/v1/chat/completions/{id:path}", self.retrieve),
            Route("/v1/chat/completions/{id:path}", self.update, methods=["POST"]),
            Route("/v1/chat/completions/{id:path}", self.delete, methods=["DELETE"]),
        ]

    async def list_all(self, http: Request) -> Response:
        pairs = (
            (re.fullmatch(r"metadata\[(.*)\]", name, re.DOTALL), value) for name, value in http.query_params.items()
        )
        metadata = {match[1]: value for match, value in pairs if match}
        given, page = (
            validated(_Filter, {"model": http.query_params.get("model"), "metadata": metadata}),
            read_page(http, "asc"),
        )
        wanted = completions.Filter(given.model, given.metadata)
        if (found := await needed(self._database).read(completions.page, owner(http), wanted, page)) is None:
            raise _not_found(page.after or "", "after")
        return item_list(list(map(msgspec.json.decode, found)), page.limit)

    async def retrieve(self, http: Request) -> Response:
        return self._shown(
            http, await needed(self._database).read(completions.get, owner(http), http.path_params["id"])
        )

    async def update(self, http: Request) -> Response:
        metadata = (await read_body(http, partial(validated, MetadataBody))).metadata
        database, completion_id = needed(self._database), http.path_params["id"]
        return self._shown(http, await database.write(completions.set_metadata, owner(http), completion_id, metadata))

    async def delete(self, http: Request) -> Response:
        if not await needed(self._database).write(completions.remove, owner(http), given := http.path_params["id"]):
            raise _not_found(given)
        return Json({"id": given, "object": "chat.completion.deleted", "deleted": True})

    async def messages(self, http: Request) -> Response:
        page, given = read_page(http, "asc"), http.path_params["id"]
        if (texts := await needed(self._database).read(completions.messages, owner(http), given)) is None:
            raise _not_found(given)
        if (rest := rest_of(await asyncio.to_thread(_shown_messages, texts, given), page)) is None:
            raise NotFound(f"The chat completion has no message with the id {(page.after or '')[:100]!r}.", "after")
        return item_list(rest, page.limit)

    def _shown(self, http: Request, body: bytes | None) -> Response:
        if body is None:
            raise _not_found(http.path_params["id"])
        return Response(body, media_type="application/json")
