"""The routes under `/v1/conversations`."""

import time
from functools import partial
from typing import Any

from pydantic import Field
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route

from deployments.contracts.errors import InvalidRequest
from serve_app.api.common.field_types import Metadata
from serve_app.api.common.paging import item_list, read_page
from serve_app.api.common.store import storable, storable_page
from serve_app.api.responses.backend import ResponsesBackend
from serve_app.api.responses.ids import checked_id, not_found, with_ids
from serve_app.api.responses.items import ItemReader
from serve_app.http.auth import owner
from serve_app.http.body import read_body, validated
from serve_app.http.replies import Json
from serve_app.settings.application import Settings
from serve_app.settings.validation import Lenient
from serve_app.store import conversations
from serve_app.store.records import ConversationRecord, Item, new_id


class ConversationBody(Lenient):
    items: list[Any] = Field(default_factory=list)
    metadata: Metadata = Field(default_factory=dict)


def _shown(conversation: ConversationRecord) -> Response:
    return Json({"object": "conversation", **vars(conversation)})


class ConversationRoutes:
    def __init__(self, settings: Settings, backend: ResponsesBackend) -> None:
        self._backend = backend
        self._items = ItemReader(settings, backend.sealer, "items")

    def routes(self) -> list[BaseRoute]:
        one, item = "/v1/conversations/{id}", "/v1/conversations/{id}/items/{item_id}"
        return [
            Route("/v1/conversations", self.create, methods=["POST"]),
            Route(one, self.retrieve),
            Route(one, self.update, methods=["POST"]),
            Route(one, self.delete, methods=["DELETE"]),
            Route(f"{one}/items", self.list_items),
            Route(f"{one}/items", self.add_items, methods=["POST"]),
            Route(item, self.retrieve_item),
            Route(item, self.delete_item, methods=["DELETE"]),
        ]

    async def create(self, http: Request) -> Response:
        metadata, items = await self._read(http, required=None)
        conversation = ConversationRecord(new_id("conv"), int(time.time()), metadata)
        await self._backend.database.write(conversations.create, owner(http), conversation, items)
        return _shown(conversation)

    async def retrieve(self, http: Request) -> Response:
        return _shown(await self._found(http))

    async def update(self, http: Request) -> Response:
        metadata, _ = await self._read(http, required="metadata")
        changed = await self._backend.database.write(conversations.set_metadata, owner(http), self._id(http), metadata)
        if changed is None:
            raise not_found("conv", http.path_params["id"])
        return _shown(changed)

    async def delete(self, http: Request) -> Response:
        if not await self._backend.database.write(conversations.remove, owner(http), self._id(http)):
            raise not_found("conv", http.path_params["id"])
        return Json({"id": self._id(http), "object": "conversation.deleted", "deleted": True})

    async def list_items(self, http: Request) -> Response:
        page, conversation = read_page(http), await self._found(http)
        page = storable_page(page)
        if (items := await self._backend.database.read(conversations.list_items, conversation.id, page)) is None:
            raise not_found("item", http.query_params["after"], "after")
        return item_list(items, page.limit)

    async def add_items(self, http: Request) -> Response:
        _, items = await self._read(http, required="items")
        added = await self._backend.database.write(conversations.add_items, owner(http), self._id(http), items)
        if added is None:
            raise not_found("conv", http.path_params["id"])
        return item_list(added, len(added))

    async def retrieve_item(self, http: Request) -> Response:
        conversation, item_id = await self._found(http), http.path_params["item_id"]
        if (
            item := await self._backend.database.read(conversations.get_item, conversation.id, storable(item_id))
        ) is None:
            raise not_found("item", item_id)
        return Json(item)

    async def delete_item(self, http: Request) -> Response:
        conversation, item_id = await self._found(http), http.path_params["item_id"]
        if not await self._backend.database.write(conversations.remove_item, conversation.id, storable(item_id)):
            raise not_found("item", item_id)
        return _shown(conversation)

    def _id(self, http: Request) -> str:
        return checked_id("conv", http.path_params["id"], "conversation_id")

    async def _found(self, http: Request) -> ConversationRecord:
        if (found := await self._backend.database.read(conversations.get, owner(http), self._id(http))) is None:
            raise not_found("conv", http.path_params["id"])
        return found

    async def _read(self, http: Request, required: str | None) -> tuple[dict[str, str], list[Item]]:
        metadata, items = await read_body(http, partial(self._parse, required), may_be_empty=not required, is_kept=True)
        return metadata, with_ids(await self._backend.resolved(owner(http), items, "items"), [])

    def _parse(self, required: str | None, data: dict[str, Any]) -> tuple[dict[str, str], list[Item]]:
        if required and required not in data:
            raise InvalidRequest(f"`{required}` is required.", required)
        body = validated(ConversationBody, data)
        return body.metadata, self._items.read(body.items)
