"""What the Responses and Conversations routes share: the store, the run manager, the sealer and the tool servers."""

from collections.abc import Sequence
from functools import partial

from deployments.contracts.errors import InvalidRequest
from serve_app.access.control import Access
from serve_app.access.sealing import Sealer
from serve_app.api.common.store import needed
from serve_app.api.responses.contexts import Contexts
from serve_app.api.responses.ids import checked_id, not_found, response_of
from serve_app.api.responses.writer import ResponseWriter
from serve_app.errors import PreviousResponseNotFound
from serve_app.pipeline.client import Pipeline
from serve_app.runs.manager import RunManager
from serve_app.settings.application import Settings
from serve_app.store.database import Database
from serve_app.store.records import Item, ItemHistory
from serve_app.telemetry import request_log
from serve_app.telemetry.request_log import Destination
from serve_app.tools.registry import ServerRegistry

_MAX_REFERENCED = 10_000


def previous_not_found(previous_id: str) -> PreviousResponseNotFound:
    message = f"The previous response {previous_id[:100]!r} was not found: it is not stored, or has expired."
    return PreviousResponseNotFound(message, "previous_response_id")


class ResponsesBackend:
    def __init__(
        self,
        pipeline: Pipeline,
        settings: Settings,
        database: Database | None,
        sealing_keys: list[str],
        access: Access,
        log: Destination,
    ) -> None:
        stored_key = (lambda: database.facts.get("sealing_key")) if database else None
        self.sealer = Sealer(sealing_keys, stored_key, request_log.key)
        self.registry = ServerRegistry(
            settings, lambda server: access.policies.may_use_tool_server(request_log.key(), server)
        )
        self.make_writer = partial(ResponseWriter, sealer=self.sealer)
        self.contexts = Contexts()
        keep_s = settings.response_ttl_days * 86400
        self._store = (
            (database, RunManager(database, pipeline, self.make_writer, self.registry, keep_s, access, log))
            if database
            else None
        )

    @property
    def is_on(self) -> bool:
        return self._store is not None

    @property
    def database(self) -> Database:
        return needed(self._store)[0]

    @property
    def manager(self) -> RunManager:
        return needed(self._store)[1]

    def start(self) -> None:
        if self._store:
            self.manager.start()

    async def close(self) -> None:
        if self._store:
            await self.manager.close()
        await self.registry.close()

    async def history(self, owner: str, previous_id: str | None, conversation_id: str | None) -> ItemHistory:
        if conversation_id:
            key = checked_id("conv", conversation_id, "conversation")
            if (history := await self.database.read(self.contexts.of_conversation, owner, key)) is None:
                raise not_found("conv", conversation_id, "conversation")
            return history
        if not previous_id:
            return ItemHistory()
        param = "previous_response_id"
        found = await self.database.read(self.contexts.of_response, owner, checked_id("resp", previous_id, param))
        if found is None:
            raise previous_not_found(previous_id)
        given, output = found
        if output is None:
            raise InvalidRequest(f"The previous response {previous_id!r} is still running.", param)
        return ItemHistory(given + output, parent_id=previous_id)

    async def resolved(self, owner: str, items: list[Item], field: str, earlier: Sequence[Item] = ()) -> list[Item]:
        """Replaces each `item_reference` with the item that it names, from `earlier` or from the store."""
        wanted = {index: item["id"] for index, item in enumerate(items) if item["type"] == "item_reference"}
        if not wanted:
            return items
        if len(set(filter(None, map(response_of, wanted.values())))) > _MAX_REFERENCED:
            raise InvalidRequest(f"`{field}` refers to more than {_MAX_REFERENCED} responses.", field)
        found = {item["id"]: item for item in earlier}
        if self.is_on and (missing := [item_id for item_id in wanted.values() if item_id not in found]):
            found |= await self.database.read(self.contexts.referenced, owner, missing)
        for index, item_id in wanted.items():
            # LangChain keeps only the id of a streamed reasoning item.
            if not self.is_on and items[index].get("is_reasoning"):
                found[item_id] = {"type": "reasoning", "id": item_id, "summary": [], "content": []}
            if item_id not in found:
                raise not_found("item", item_id, f"{field}[{index}].id")
        return [found[wanted[index]] if index in wanted else item for index, item in enumerate(items)]
